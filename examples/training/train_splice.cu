// Trains a small SpliceAI-like tower on one gene, until it finds that gene's splice sites and nothing else.
//
//     train_splice GENE.fa SITES.safetensors
//
// The tensors `acceptors` and `donors` give the sites' positions in the first record, from 0. One gene is far too
// little to find the sites of others: this shows the calls.
#include <tileweld/dilated_conv.cuh>
#include <tileweld/dilated_conv_training.cuh>

#include "common/safetensors.hpp"
#include "splice/fasta.hpp"
#include "splice/input_file.hpp"
#include "training/trainer.cuh"

extern template class tileweld::dilated_conv_stack<__nv_bfloat16>;
extern template class tileweld::training<tileweld::dilated_conv_stack_traits<__nv_bfloat16>>;

namespace {

using element = __nv_bfloat16;

constexpr int letters = 4;
constexpr int classes = 3;  // no site, acceptor, donor
constexpr int channels = 32;
constexpr int steps = 600;

struct gene {
  std::vector<float> one_hot;  // [length, letters]
  std::vector<int> labels;
};

gene read_gene(const std::string& fasta_path, const example::safetensors& sites) {
  constexpr std::size_t longest = 1 << 22;
  splice_tool::input_file input(fasta_path);
  splice_tool::fasta_reader reader(input, input.name());
  std::vector<splice_tool::base> bases;
  if (!reader.next_record() || reader.read(bases, longest) < 2 || bases.size() == longest) {
    throw example::error(input.name() + ": expected a first record of 2 to " + std::to_string(longest - 1) + " bases");
  }
  gene read{{}, std::vector<int>(bases.size())};
  for (const splice_tool::base base : bases) {
    for (int letter = 0; letter < letters; ++letter) read.one_hot.push_back(static_cast<int>(base) == letter ? 1 : 0);
  }
  for (const auto& [label, name] : {std::pair(1, "acceptors"), std::pair(2, "donors")}) {
    const tw::any_view<1> positions = sites.tensor<1>(name);
    for (tw::index_t i = 0; i < positions.size(); ++i) {
      const auto at = positions.load<double>(i);
      if (!(at >= 0 && at < static_cast<double>(bases.size()))) {
        sites.fail("entry " + std::to_string(i) + " of '" + name + "' lies outside the record " + reader.name());
      }
      read.labels[static_cast<std::size_t>(at)] = label;
    }
  }
  return read;
}

/// The weighted cross-entropy of [length, classes] logits, and its gradient.
__global__ void cross_entropy(tw::view<const element, 2> logits, const int* labels, tw::view<element, 2> d_logits,
                              float* loss) {
  const tw::index_t at = blockIdx.x * example::block_threads + threadIdx.x;
  if (at >= logits.extent(0)) return;
  constexpr float site_weight = 30;  // they are rare
  const float weight = (labels[at] == 0 ? 1 : site_weight) / static_cast<float>(logits.extent(0));
  float odds[classes];  // against the right class
  float total = 0;
  for (int i = 0; i < classes; ++i)
    total += odds[i] = expf(logits.load<float>(at, i) - logits.load<float>(at, labels[at]));
  for (int i = 0; i < classes; ++i)
    d_logits(at, i) = __float2bfloat16(weight * (odds[i] / total - (i == labels[at] ? 1.0F : 0.0F)));
  atomicAdd(loss, weight * logf(total));
}

/// A stem, four residual units of two blocks each, and a head.
struct tower {
  tower(example::trainer& trainer, example::device_memory& gpu) {
    const auto append = [&](int outputs, int inputs, int taps) -> tw::dilated_conv_stage& {
      const float spread = 1 / std::sqrt(static_cast<float>(inputs * taps));
      const auto weight = trainer.add(0, spread, outputs, inputs, taps);
      const auto bias = trainer.add(0, spread, outputs);
      back.d_weights.push_back({{}, weight.gradient, bias.gradient, {}});
      back.forward.running.emplace_back();
      tw::dilated_conv_stage& stage = stages.emplace_back();
      stage.weights = {{}, weight.value, bias.value, {}};
      return stage;
    };
    const std::vector<float> ones(channels, 1);
    const auto append_block = [&](int dilation, int residual) {
      tw::dilated_conv_stage& stage = append(channels, channels, 11);
      const auto scale = trainer.add(1, 0, channels);
      const auto shift = trainer.add(0, 0, channels);
      stage.weights.norm = {scale.value, shift.value, {}, {}};
      stage.batch_statistics = true;
      stage.dilation = dilation;
      stage.residual = residual;
      back.d_weights.back().norm = {scale.gradient, shift.gradient};
      back.forward.running.back() = {gpu.upload(tw::view(ones.data(), channels)),
                                     gpu.upload(tw::view(ones.data(), channels))};
    };
    append(channels, letters, 1).before = tw::activation_kind::none;
    for (const int dilation : {1, 1, 4, 4}) {
      const int trunk = static_cast<int>(stages.size()) - 1;
      append_block(dilation, tw::dilated_conv_stage::none);
      append_block(dilation, trunk);
    }
    append(classes, channels, 1).output = 0;
  }

  /// With the running statistics in the place of the batch's.
  std::vector<tw::dilated_conv_stage> for_inference() const {
    std::vector<tw::dilated_conv_stage> frozen = stages;
    for (std::size_t i = 0; i < frozen.size(); ++i) {
      frozen[i].batch_statistics = false;
      frozen[i].weights.norm.mean = back.forward.running[i].mean;
      frozen[i].weights.norm.variance = back.forward.running[i].variance;
    }
    return frozen;
  }

  std::vector<tw::dilated_conv_stage> stages;
  tw::dilated_conv_stack_backward_args<element> back;
};

int train(const gene& data) {
  const auto length = static_cast<tw::index_t>(data.labels.size());
  example::device_memory gpu;
  example::trainer trainer(gpu);
  tower model(trainer, gpu);
  auto stack = example::unwrap(tw::dilated_conv_stack_training<element>::create(model.stages));

  const auto labels = gpu.upload<int>(tw::view(data.labels.data(), length));
  const auto logits = gpu.allocate<element>({length, classes});
  const auto d_logits = gpu.allocate<element>({length, classes});
  auto& args = model.back.forward;
  args.x = gpu.upload<element>(tw::view(data.one_hot.data(), 1, length, letters)).transposed();
  args.outputs = {logits.transposed().broadcast(0)};
  model.back.d_outputs = {d_logits.transposed().broadcast(0)};
  const tw::device_span saved = gpu.workspace(stack.saved_bytes(args));
  const tw::device_span workspace = gpu.workspace(stack.workspace_bytes(args));

  trainer.run(steps, 3e-3F, [&](float* loss) {
    example::check(stack.set_weights(model.stages));
    example::check(stack.forward(args, saved, workspace));
    cross_entropy<<<example::blocks_for(length), example::block_threads>>>(logits, labels.data(), d_logits, loss);
    example::check(stack.backward(model.back, saved, workspace));
  });

  const auto trained = example::unwrap(tw::dilated_conv_stack<element>::create(model.for_inference()));
  example::check(trained.run(args, gpu.workspace(trained.workspace_bytes(args))));
  const std::vector<element> scores = example::device_memory::download(logits);
  const auto lower = [](element a, element b) { return __bfloat162float(a) < __bfloat162float(b); };
  int sites = 0;
  int found = 0;
  int wrong = 0;
  auto row = scores.begin();
  for (const int label : data.labels) {
    const auto guess = std::max_element(row, row + classes, lower) - row;
    sites += label != 0 ? 1 : 0;
    if (guess != 0) ++(guess == label ? found : wrong);
    row += classes;
  }
  std::printf("it finds %d of the %d sites in %lld bases, and %d others\n", found, sites, length, wrong);
  return found == sites && wrong == 0 ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  return example::guarded_main([&] {
    if (argc != 3) throw example::error("usage: train_splice GENE.fa SITES.safetensors");
    const gene data = read_gene(argv[1], example::safetensors(argv[2]));
    return example::gpu_present() ? train(data) : example::skip();
  });
}
