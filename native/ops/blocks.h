/* What attention needs of the CHOOSE_BLOCKS stage. */
#ifndef NP_OPS_BLOCKS_H
#define NP_OPS_BLOCKS_H

#include "ops/stage.h"

/* Zero the keys of a page's blocks that end at a token or later. */
void np_erase_blocks(const np_choose_blocks *op, uint8_t *page, int first);

#endif
