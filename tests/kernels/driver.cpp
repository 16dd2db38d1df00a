// Runs one instruction set's `multiply` without Python, so that an emulator can. See test_cross.py for the input.
#include <cstring>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "interface.h"

using namespace qx;

int main() {
  std::map<std::string, std::vector<uint8_t>> in;
  std::string name;
  for (size_t size; std::cin >> name >> size && std::cin.ignore();) {
    in[name].resize(size);
    std::cin.read(reinterpret_cast<char*>(in[name].data()), size);
    if (name != "x" && name != "query") continue;

    const auto number = [&](const char* key, int index = 0) {
      return reinterpret_cast<double*>(in.at(key).data())[index];
    };
    const Options options{int(number("x_dtype"))};
    std::vector<uint8_t> out(number("out_bytes"));
    if (name == "query") {
      const int64_t heads = number("heads"), positions = number("positions"), width = number("width");
      const auto of = [&](const char* key) { return Heads{in[key].data(), 0, 2 * positions * width, 2 * width}; };
      TESTED.attention(
          {of("query"), of("key"), of("value"), {}, out.data(), 1, heads, 1, positions, positions, width, true, 1},
          options);
    } else {
      Part part{};
#define X(key) \
  if (in.count(#key)) part.key = {int64_t(number(#key)), int64_t(number(#key, 1))};
      QX_SECTIONS(X)
#undef X
#define X(key) part.key = number(#key);
      QX_INTEGERS(X) QX_FLOATS(X) std::memcpy(part.table, in["table"].data(), sizeof part.table);
      std::memcpy(part.rounded_table, in["rounded_table"].data(), sizeof part.rounded_table);
      part.grid = reinterpret_cast<int32_t*>(in["grid"].data());
      const Product product{{&part, in["data"].data()}, in["x"].data(), part.in_features,
                            int64_t(number("x_rows")),  out.data(),     part.out_features};
      TESTED.multiply(&product, 1, options);
    }
    std::cout.write(reinterpret_cast<char*>(out.data()), out.size()).flush();
    in.clear();
  }
}
