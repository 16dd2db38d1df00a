// What llama.cpp makes of a picture, for mtmd.py. Usage: mtmd_probe MODEL MMPROJ WIDTH HEIGHT < pixels
// Writes the picture's embeddings in float32.

#include <cstdio>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

#include "llama.h"
#include "mtmd.h"

int main(int, char** arguments) {
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
  if (!model) return 1;
  mtmd_context_params settings = mtmd_context_params_default();
  settings.n_threads = 1;
  settings.use_gpu = settings.warmup = false;
  settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  mtmd_context* context = mtmd_init_from_file(arguments[2], model, settings);
  if (!context) return 1;

  std::vector<unsigned char> pixels(std::istreambuf_iterator<char>(std::cin), {});
  const mtmd_bitmap* picture = mtmd_bitmap_init(std::stoi(arguments[3]), std::stoi(arguments[4]), pixels.data());
  std::string marker = mtmd_default_marker();
  mtmd_input_text text = {marker.data(), marker.size(), false, true};
  mtmd_input_chunks* chunks = mtmd_input_chunks_init();
  if (mtmd_tokenize(context, chunks, &text, &picture, 1)) return 1;
  for (size_t i = 0; i < mtmd_input_chunks_size(chunks); i++) {
    const mtmd_input_chunk* chunk = mtmd_input_chunks_get(chunks, i);
    if (mtmd_input_chunk_get_type(chunk) != MTMD_INPUT_CHUNK_TYPE_IMAGE) continue;
    if (mtmd_encode_chunk(context, chunk)) return 1;
    size_t count = mtmd_input_chunk_get_n_tokens(chunk) * llama_model_n_embd_inp(model);
    std::fwrite(mtmd_get_output_embd(context), sizeof(float), count, stdout);
  }
  return 0;
}
