#include "splice/scorer.hpp"

#include <memory>

extern template class tileweld::dilated_conv_stack<float>;
extern template class tileweld::dilated_conv_stack<__half>;
extern template class tileweld::dilated_conv_stack<__nv_bfloat16>;

namespace splice_tool {
namespace {

constexpr int threads = 256;

// In both kernels, a thread has one position of one strand. Strand 1 is the reverse complement.
template <class T>
__global__ void encode_one_hot(const base* bases, tw::view<T, 3> x) {
  const auto length = static_cast<int>(x.extent(2));
  const auto position = static_cast<int>(blockIdx.x * threads + threadIdx.x);
  if (position >= length) return;
  const bool reverse = blockIdx.y == 1;
  const auto code = static_cast<int>(bases[reverse ? length - 1 - position : position]);
  for (int channel = 0; channel < input_channels; ++channel) {
    x.store(code == (reverse ? input_channels - 1 - channel : channel) ? 1.0F : 0.0F, blockIdx.y, channel, position);
  }
}

template <class T>
__global__ void collect_hits(tw::view<T, 3> logits, float threshold, hit* hits, int* count) {
  const auto length = static_cast<int>(logits.extent(2));
  const auto position = static_cast<int>(blockIdx.x * threads + threadIdx.x);
  if (position >= length) return;
  const bool reverse = blockIdx.y == 1;
  float logit[classes];
  for (int kind = 0; kind < classes; ++kind) logit[kind] = logits.template load<float>(blockIdx.y, kind, position);
  for (int kind = 1; kind < classes; ++kind) {
    float total = 0;
    for (const float other : logit) total += expf(other - logit[kind]);
    // A NaN is passed on too, for the host to report.
    if (!(1 / total < threshold))
      hits[atomicAdd(count, 1)] = {reverse ? length - 1 - position : position, kind == 2, reverse, 1 / total};
  }
}

template <class T>
class gpu_scorer {
 public:
  gpu_scorer(const model& host, const scorer_options& options, const tw::dilated_conv_stack_options& arithmetic)
      : stack_(example::unwrap(tw::dilated_conv_stack<T>::create(upload_stages(host, memory_), arithmetic))),
        threshold_(options.threshold),
        strands_(options.both_strands ? 2 : 1),
        bases_(allocate<base>(options.longest_window)),
        x_(allocate<T>(strands_ * options.longest_window * input_channels)),
        logits_(allocate<T>(strands_ * options.longest_window * classes)),
        hits_(allocate<hit>(strands_ * options.longest_window * (classes - 1))),
        count_(allocate<int>(1)) {}

  tw::path path(tw::index_t length) const { return stack_.describe(args_for(length)).path; }

  std::vector<hit> score(const std::vector<base>& window) {
    const auto length = static_cast<tw::index_t>(window.size());
    const tw::dilated_conv_stack_args<T> args = args_for(length);
    if (const std::size_t needed = stack_.workspace_bytes(args); needed > workspace_.bytes()) {
      workspace_ = example::unwrap(tw::buffer::allocate(needed));
    }

    const dim3 grid(static_cast<unsigned>((length + threads - 1) / threads), static_cast<unsigned>(strands_));
    example::check(cudaMemcpy(bases_, window.data(), window.size(), cudaMemcpyHostToDevice));
    example::check(cudaMemset(count_, 0, sizeof(int)));
    encode_one_hot<<<grid, threads>>>(bases_, one_hot(length));
    example::check(stack_.run(args, workspace_));
    collect_hits<<<grid, threads>>>(args.outputs[0], threshold_, hits_, count_);
    example::check(cudaGetLastError());

    std::vector<hit> hits(static_cast<std::size_t>(example::device_memory::download(tw::view(count_, 1))[0]));
    example::check(cudaMemcpy(hits.data(), hits_, hits.size() * sizeof(hit), cudaMemcpyDeviceToHost));
    for (const hit& found : hits) {
      if (std::isnan(found.probability)) {
        throw example::error("a score is not a number: the model holds one, or overflows in this precision");
      }
    }
    return hits;
  }

 private:
  tw::view<T, 3> one_hot(tw::index_t length) const {
    return tw::view(x_, strands_, length, input_channels).transposed();
  }

  tw::dilated_conv_stack_args<T> args_for(tw::index_t length) const {
    tw::dilated_conv_stack_args<T> args;
    args.x = one_hot(length);
    args.outputs = {tw::view(logits_, strands_, length, classes).transposed()};
    return args;
  }

  template <class Element>
  Element* allocate(tw::index_t count) {
    return static_cast<Element*>(memory_.workspace(static_cast<std::size_t>(count) * sizeof(Element)).data);
  }

  example::device_memory memory_;
  tw::dilated_conv_stack<T> stack_;
  float threshold_;
  tw::index_t strands_;
  base* bases_;
  T* x_;
  T* logits_;
  hit* hits_;
  int* count_;
  tw::buffer workspace_;
};

template <class T>
scorer make_typed_scorer(const model& host, const scorer_options& options) {
  tw::dilated_conv_stack_options arithmetic;
  if (options.precision == "tf32") arithmetic.precision = tw::precision::tf32;
  const auto made = std::make_shared<gpu_scorer<T>>(host, options, arithmetic);
  return {[made](const std::vector<base>& window) { return made->score(window); }, made->path(options.longest_window)};
}

}  // namespace

scorer make_scorer(const model& host, const scorer_options& options) {
  if (options.precision == "fp16") return make_typed_scorer<__half>(host, options);
  if (options.precision == "bf16") return make_typed_scorer<__nv_bfloat16>(host, options);
  return make_typed_scorer<float>(host, options);
}

}  // namespace splice_tool
