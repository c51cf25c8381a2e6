# A library of its own: running a model never loads it. It needs no instruction-set flags.
add_library(nopal_quantize SHARED quantize.c search.c widen.c)
target_link_libraries(nopal_quantize PRIVATE m)
install(TARGETS nopal_quantize LIBRARY DESTINATION nopal/_native)
install(FILES quantize.h DESTINATION nopal/_native)
