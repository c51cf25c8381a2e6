def begin(*streams):
    """Start streams in the same step, without reading them."""
    for stream in streams:
        stream._submitted = True
    streams[0]._request.scheduler.submit([stream._request for stream in streams])
