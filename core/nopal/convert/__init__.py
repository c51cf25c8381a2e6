"""Turn a Hugging Face folder into a GGUF. `pipeline.convert_folder` is the way in.

Nothing is imported here, because the cache uses `atomic` and `folder` without numpy.
"""
