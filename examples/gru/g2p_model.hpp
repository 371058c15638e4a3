// Kyubyong Park's g2p model: a GRU reads a word's letters, and a second one writes its phonemes, a step at a time.
#pragma once

#include <tileweld/gru.cuh>

#include <algorithm>
#include <string>
#include <vector>

#include "common/example.hpp"
#include "common/safetensors.hpp"

namespace g2p {

using tokens = std::vector<int>;

inline constexpr int end_of_letters = 2;
inline constexpr int first_letter = 3;
inline constexpr int start_of_phonemes = 2;
inline constexpr int end_of_phonemes = 3;
inline constexpr int max_phonemes = 20;

struct encoding {
  tw::view<float, 3> outputs;  // [letters, words, H]
  tw::view<float, 3> state;    // [1, words, H]
};

/// The two GRUs run on the GPU; the embeddings and the choice of each phoneme stay on the host. `file` must outlive it.
class model {
 public:
  explicit model(const example::safetensors& file, const tw::gru_options& options = {})
      : letters_(file.tensor<2>("enc_emb")),
        phonemes_(file.tensor<2>("dec_emb")),
        scores_{file.tensor<2>("fc_w"), file.tensor<1>("fc_b")},
        hidden_(file.tensor<2>("enc_w_hh").extent(1)),
        encoder_(load(file, "enc_", options)),
        decoder_(load(file, "dec_", options)) {
    if (phonemes_.extent(0) <= end_of_phonemes || scores_.weight.extent(0) != phonemes_.extent(0) ||
        scores_.bias.extent(0) != phonemes_.extent(0) || scores_.weight.extent(1) != hidden_) {
      file.fail("fc_w and fc_b do not fit dec_emb and the hidden size");
    }
  }

  /// One call for all the words, whatever their lengths.
  encoding encode(const std::vector<tokens>& words, example::device_memory& memory) const {
    std::vector<int> lengths;
    lengths.reserve(words.size());
    for (const tokens& word : words) lengths.push_back(static_cast<int>(word.size()));
    const int steps = *std::max_element(lengths.begin(), lengths.end());
    const auto batch = static_cast<tw::index_t>(words.size());
    tokens padded;
    for (std::size_t t = 0; t < static_cast<std::size_t>(steps); ++t) {
      for (const tokens& word : words) padded.push_back(t < word.size() ? word[t] : 0);
    }

    const encoding result{memory.allocate<float>({steps, batch, hidden_}), memory.allocate<float>({1, batch, hidden_})};
    tw::gru_args<float> args;
    args.x = memory.upload(tw::view(embed(letters_, padded).data(), steps, batch, letters_.extent(1)));
    args.lengths = memory.upload<int>(tw::view(lengths.data(), batch));
    args.y = result.outputs;
    args.final_state = result.state;
    example::check(encoder_.run(args, memory.workspace(encoder_.workspace_bytes(args))));
    return result;
  }

  /// Greedy decoding: one call for each step, with the state carried in place.
  std::vector<tokens> decode(const tw::view<float, 3>& state, example::device_memory& memory) const {
    const tw::view<float, 3> x = memory.allocate<float>({1, state.extent(1), phonemes_.extent(1)});
    tw::gru_args<float> args;
    args.x = x;
    args.initial_state = state;
    args.final_state = state;
    const tw::device_span workspace = memory.workspace(decoder_.workspace_bytes(args));

    std::vector<tokens> spoken(static_cast<std::size_t>(state.extent(1)));
    tokens last(spoken.size(), start_of_phonemes);
    for (int step = 0; step < max_phonemes; ++step) {
      const std::vector<float> embedded = embed(phonemes_, last);
      example::check(cudaMemcpy(x.data(), embedded.data(), embedded.size() * sizeof(float), cudaMemcpyHostToDevice));
      example::check(decoder_.run(args, workspace));
      const std::vector<float> h = example::device_memory::download(state);
      for (std::size_t word = 0; word < spoken.size(); ++word) {
        if (last[word] != end_of_phonemes) last[word] = likeliest(h.data() + word * static_cast<std::size_t>(hidden_));
        if (last[word] != end_of_phonemes) spoken[word].push_back(last[word]);
      }
    }
    return spoken;
  }

 private:
  static tw::gru<float> load(const example::safetensors& file, const std::string& prefix,
                             const tw::gru_options& options) {
    example::device_memory sources;
    tw::gru_layer layer;
    layer.forward.w_ih = sources.upload(file.tensor<2>(prefix + "w_ih"));
    layer.forward.w_hh = sources.upload(file.tensor<2>(prefix + "w_hh"));
    layer.forward.b_ih = sources.upload(file.tensor<1>(prefix + "b_ih"));
    layer.forward.b_hh = sources.upload(file.tensor<1>(prefix + "b_hh"));
    tw::gru<float> gru = example::unwrap(tw::gru<float>::create({layer}, options));
    example::check(cudaStreamSynchronize(nullptr));  // the sources are freed next
    return gru;
  }

  static std::vector<float> embed(const tw::any_view<2>& table, const tokens& chosen) {
    std::vector<float> rows;
    for (const int token : chosen) {
      if (token >= table.extent(0)) throw example::error("the model has no token " + std::to_string(token));
      for (tw::index_t i = 0; i < table.extent(1); ++i) rows.push_back(table.load<float>(token, i));
    }
    return rows;
  }

  int likeliest(const float* h) const {
    std::vector<float> scores;
    for (tw::index_t phoneme = 0; phoneme < scores_.weight.extent(0); ++phoneme) {
      auto score = scores_.bias.load<float>(phoneme);
      for (tw::index_t unit = 0; unit < hidden_; ++unit) score += scores_.weight.load<float>(phoneme, unit) * h[unit];
      scores.push_back(score);
    }
    return static_cast<int>(std::max_element(scores.begin(), scores.end()) - scores.begin());
  }

  tw::any_view<2> letters_;
  tw::any_view<2> phonemes_;
  tw::linear_weights scores_;
  tw::index_t hidden_;
  tw::gru<float> encoder_;
  tw::gru<float> decoder_;
};

}  // namespace g2p
