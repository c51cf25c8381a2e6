# A library of its own: running a model never loads it. It needs no instruction-set flags.
add_library(nopal_quantize SHARED quantize.c search.c widen.c)
install(PROGRAMS $<TARGET_FILE:nopal_quantize> DESTINATION nopal/_native)
install(FILES quantize.h DESTINATION nopal/_native)
