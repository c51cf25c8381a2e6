/* The C forms of the ops in custom.py. Each call handles one token's row. */
#include <math.h>
#include <nopal_op.h>

nopal_op layer_norm, clamp; /* so that the compiler checks their signatures */

void layer_norm(const nopal_row *row) {
    const float *x = row->inputs[0], eps = row->constants[0][0];
    const int width = row->output_width;
    double sum = 0, squares = 0;
    for (int i = 0; i < width; i++) sum += x[i];
    const double mean = sum / width;
    for (int i = 0; i < width; i++) squares += (x[i] - mean) * (x[i] - mean);
    const double gain = 1 / sqrt(squares / width + eps);
    for (int i = 0; i < width; i++) row->output[i] = (float)((x[i] - mean) * gain);
}

void clamp(const nopal_row *row) {
    const float *x = row->inputs[0], limit = row->constants[0][0];
    for (int i = 0; i < row->output_width; i++)
        row->output[i] = x[i] < -limit ? -limit : x[i] > limit ? limit : x[i];
}
