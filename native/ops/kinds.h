/* Every kind of op: its constant in api.h, less NP_, and the np_NAME_op that runs it. */
#ifndef NP_KINDS_H
#define NP_KINDS_H

#define KINDS(X)                                                                                         \
    X(EMBED, embed) X(CONSTANT, constant) X(POSITION, position) X(LINEAR, linear) X(NORM, norm)          \
    X(ANGLES, angles) X(ROTATE, rotate) X(ATTEND, attend) X(CONV, conv) X(SCAN, scan) X(GATHER, gather)  \
    X(SLICE, slice) X(CONCAT, concat) X(ACTIVATE, activate) X(ADD, add) X(MUL, mul) X(DIVIDE, divide)    \
    X(SCALE, scale) X(CLAMP, clamp) X(SOFTMAX, softmax) X(SUM, sum) X(TOP_K, top_k) X(TAKE, take)        \
    X(WEIGHTED_SUM, weighted_sum) X(AFTER, after) X(CUSTOM, custom) X(CHOOSE_BLOCKS, choose_blocks)      \
    X(REPEAT, repeat) X(GREATER, greater) X(MASK, mask) X(EMBED_NGRAMS, embed_ngrams)                    \
    X(GIVEN, given) X(MERGE, merge)

#endif
