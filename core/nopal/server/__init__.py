"""The HTTP server.

A module in `apis` translates a body into one of `requests`. A `Job` gives that request its model,
and `choices` or `vectors` runs it. The API's `Shape` translates what comes back.
"""
