// Finds the best match of some DNA motifs in a sequence, with block_dilated_conv inside a kernel of its own.
//
// The load hook one-hot encodes the letters on the fly, and the store hook keeps only each motif's best position, so
// neither the encoded sequence nor the scores ever reach memory.
#include <tileweld/dilated_conv.cuh>

#include <random>
#include <string>

#include "common/example.hpp"

extern template class tileweld::dilated_conv<__half>;

namespace {

using block = tw::block_dilated_conv<__half>;

constexpr int motif_length = 16;

/// best[motif] becomes the largest of (matching letters << 32 | position).
__global__ void __launch_bounds__(block::threads)
    scan(tw::dilated_conv_filter<__half> motifs, const std::uint8_t* letters, int length, unsigned long long* best) {
  __shared__ block::storage storage;
  const int first = static_cast<int>(blockIdx.x) * block::steps;
  const auto one_hot = [&](int base, int offset) {
    return first + offset < length && letters[first + offset] == static_cast<std::uint8_t>("ACGT"[base]) ? 1.0F : 0.0F;
  };
  const auto keep_best = [&](int motif, int step, float matches) {
    const unsigned long long entry =
        static_cast<unsigned long long>(matches) << 32 | static_cast<unsigned>(first + step);
    if (entry > best[motif]) atomicMax(&best[motif], entry);
  };
  block(storage, motifs).run(0, one_hot, keep_best);
}

int find_planted_motifs() {
  constexpr int length = 100000;
  constexpr int spacing = 23456;
  const std::vector<std::string> motifs = {"TTTTTTTTTTTTCAGG", "CCAAAGGTAAGTATCC", "GCCGCCACCATGGCGT"};
  const auto count = static_cast<int>(motifs.size());

  std::mt19937 random(1);
  std::vector<std::uint8_t> letters(length);
  for (std::uint8_t& letter : letters) letter = static_cast<std::uint8_t>("ACGT"[random() % 4]);
  std::vector<float> weight;
  int planted = 0;
  for (const std::string& motif : motifs) {
    std::copy(motif.begin(), motif.end(), letters.begin() + (planted += spacing));
    for (const char base : {'A', 'C', 'G', 'T'}) {
      for (const char letter : motif) weight.push_back(letter == base ? 1.0F : 0.0F);
    }
  }

  example::device_memory gpu;
  tw::dilated_conv_weights weights;
  weights.weight = gpu.upload(tw::view(weight.data(), count, 4, motif_length));
  const auto conv = example::unwrap(tw::dilated_conv<__half>::create(weights));
  const tw::view<long long, 1> best = gpu.allocate<long long>({count});
  example::check(cudaMemset(best.data(), 0, motifs.size() * sizeof(long long)));
  scan<<<(length + block::steps - 1) / block::steps, block::threads>>>(
      conv.filter(), gpu.upload<std::uint8_t>(tw::view(letters.data(), length)).data(), length,
      reinterpret_cast<unsigned long long*>(best.data()));
  example::check(cudaGetLastError());

  bool all_found = true;
  planted = 0;
  auto motif = motifs.begin();
  for (const long long entry : example::device_memory::download(best)) {
    const long long position = entry & 0xffffffff;
    std::printf("%s: %lld of %d letters match at %lld\n", (motif++)->c_str(), entry >> 32, motif_length, position);
    planted += spacing;
    all_found = all_found && position == planted;
  }
  return all_found ? 0 : 1;
}

}  // namespace

int main() { return example::gpu_present() ? example::guarded_main(find_planted_motifs) : example::skip(); }
