/* Adapters in a LINEAR. Each row follows its own segment's, so they all share the base's product.
 *
 * `narrow` holds scale * a @ x, as [row][matrix][the step's rank].
 */
#ifndef NP_LORA_H
#define NP_LORA_H

#include "ops/stage.h"

size_t np_lora_bytes(const np_stage *stage);
void np_lora_down(const np_stage *stage, int row, const float *x, float *narrow);

/* Add to one panel's products, [count][NP_PANEL], for the rows from `first`. */
void np_lora_up(const np_stage *stage, int matrix, int panel, int first, int count, const float *narrow, float *tile);

#endif
