// Asks llama.cpp about a GGUF file, for llama.py. Usage: llama_probe tokenize|stops|logits|hidden FILE [LORA] < input

#include <cstdio>
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "llama.h"

using Ids = std::vector<llama_token>;

static void print_line(const Ids& ids) {
  for (llama_token id : ids) std::printf("%d ", id);
  std::printf("\n");
}

static Ids read_line() {
  std::string line;
  std::getline(std::cin, line);
  std::istringstream words(line);
  return Ids(std::istream_iterator<llama_token>(words), {});
}

// Texts end with a zero byte. The first byte of each says whether to add the tokens that surround a text.
static int tokenize(const llama_vocab* vocab) {
  for (std::string text; std::getline(std::cin, text, '\0');) {
    Ids ids(4 * text.size() + 16);
    ids.resize(llama_tokenize(vocab, text.data() + 1, text.size() - 1, ids.data(), ids.size(), text[0] == '1', true));
    print_line(ids);
  }
  return 0;
}

static int stops(const llama_vocab* vocab) {
  Ids ids;
  for (llama_token id = 0; id < llama_vocab_n_tokens(vocab); id++) {
    if (llama_vocab_is_eog(vocab, id)) ids.push_back(id);
  }
  print_line(ids);
  return 0;
}

static llama_batch batch_of(const Ids& ids) {
  llama_batch batch = llama_batch_init(ids.size(), 0, 1);
  batch.n_tokens = ids.size();
  for (int i = 0; i < batch.n_tokens; i++) {
    batch.token[i] = ids[i];
    batch.pos[i] = i;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = 0;
    batch.logits[i] = true;
  }
  return batch;
}

// Reads a line of ids and a line of the encoder's ids, which may be empty. Writes a row of float32 for each id.
static int run(llama_model* model, bool hidden, const char* lora) {
  Ids ids = read_line(), encoder_ids = read_line();
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = settings.n_ubatch = ids.size() + encoder_ids.size() + 32;
  settings.n_threads = settings.n_threads_batch = 1;
  settings.type_k = settings.type_v = GGML_TYPE_F32;
  settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  settings.embeddings = hidden;
  if (hidden) settings.pooling_type = LLAMA_POOLING_TYPE_NONE;
  llama_context* context = llama_init_from_model(model, settings);
  if (!context) return 1;
  if (lora) {
    llama_adapter_lora* adapter = llama_adapter_lora_init(model, lora);
    float scale = 1;
    if (!adapter || llama_set_adapters_lora(context, &adapter, 1, &scale)) return 1;
  }
  if (!encoder_ids.empty() && llama_encode(context, batch_of(encoder_ids))) return 1;
  bool encodes = hidden && llama_model_has_encoder(model);
  if ((encodes ? llama_encode : llama_decode)(context, batch_of(ids))) return 1;
  int width = hidden ? llama_model_n_embd_out(model) : llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (size_t i = 0; i < ids.size(); i++) {
    const float* row = hidden ? llama_get_embeddings_ith(context, i) : llama_get_logits_ith(context, i);
    if (!row) return 1;
    std::fwrite(row, sizeof(float), width, stdout);
  }
  return 0;
}

int main(int, char** arguments) {
  std::string task = arguments[1];
  llama_backend_init();
  llama_model_params settings = llama_model_default_params();
  settings.vocab_only = task == "tokenize" || task == "stops";
  settings.use_extra_bufts = false;  // repacked weights take other kernels on other processors
  llama_model* model = llama_model_load_from_file(arguments[2], settings);
  if (!model) return 1;
  if (task == "tokenize") return tokenize(llama_model_get_vocab(model));
  if (task == "stops") return stops(llama_model_get_vocab(model));
  return run(model, task == "hidden", arguments[3]);
}
