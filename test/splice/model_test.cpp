// Model files, sound and broken, and the trained model on a real gene.
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>
#include <map>
#include <sstream>

#include "scratch_file.hpp"
#include "splice/input_file.hpp"
#include "splice/scorer.hpp"
#include "support/testing.hpp"

using namespace splice_tool;
using Catch::Matchers::ContainsSubstring;

namespace {

std::string file_of(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

/// Null metadata, and the bytes 1 to 6, of which tensor b has the third and fourth.
std::string two_tensors(int a_begin, int a_end) {
  std::ostringstream header;
  header << R"({"__metadata__":null,"b":{"dtype":"U8","shape":[2],"data_offsets":[2,4]},"a":{"dtype":"U8","shape":[)"
         << a_end - a_begin << R"(],"data_offsets":[)" << a_begin << ',' << a_end << "]}}";
  return file_of(header.str(), "\1\2\3\4\5\6");
}

/// A model of one unit and two channels, as the parts of a safetensors file.
struct tiny_model {
  std::map<std::string, std::vector<int>> shapes;
  std::string metadata = R"("dilations":"3","bn_eps":"1e-3","negative_slope":"0.1")";

  tiny_model() {
    const auto convolution = [&](const std::string& name, int outputs, int inputs, int taps) {
      shapes[name + ".weight"] = {outputs, inputs, taps};
      shapes[name + ".bias"] = {outputs};
    };
    convolution("stem", 2, 4, 1);
    convolution("skip.0", 2, 2, 1);
    convolution("skip.1", 2, 2, 1);
    convolution("head", 3, 2, 1);
    for (const std::string half : {"1", "2"}) {
      convolution("unit.0.conv" + half, 2, 2, 5);
      for (const char* part : {".weight", ".bias", ".running_mean", ".running_var"})
        shapes["unit.0.bn" + half + part] = {2};
    }
  }

  std::string bytes() const {
    std::ostringstream header;
    std::size_t used = 0;
    header << R"({"__metadata__":{)" << metadata << '}';
    for (const auto& [name, shape] : shapes) {
      std::size_t size = sizeof(float);
      header << ",\"" << name << R"(":{"dtype":"F32","shape":[)";
      for (std::size_t axis = 0; axis < shape.size(); ++axis) {
        header << (axis > 0 ? "," : "") << shape[axis];
        size *= static_cast<std::size_t>(shape[axis]);
      }
      header << R"(],"data_offsets":[)" << used << ',' << used + size << "]}";
      used += size;
    }
    header << '}';
    return file_of(header.str(), std::string(used, '\0'));
  }
};

/// The stages' views do not outlive the call.
model load(const std::string& bytes) {
  return read_model(example::safetensors(scratch_file("model.safetensors", bytes).path()));
}

/// Position, donor or not, and reverse or not, with the probability.
using site_map = std::map<std::tuple<long long, bool, bool>, float>;

site_map find_sites(const std::string& fasta, scorer_options options, std::size_t chunk) {
  const example::safetensors file = support::data_file("spliceai_10k");
  const model network = read_model(file);
  options.longest_window = static_cast<tw::index_t>(chunk) + 2 * network.reach;
  std::stringbuf input(fasta);
  fasta_reader reader(input, "genes.fa");
  site_map sites;
  const auto keep = [&](const std::string&, long long position, const hit& found) {
    sites[{position, found.is_donor, found.is_reverse}] = found.probability;
  };
  scan(reader, static_cast<std::size_t>(network.reach), chunk, make_scorer(network, options).score,
       {keep, [](long long) {}});
  return sites;
}

std::vector<base> read_ep300(const example::safetensors& expected) {
  const std::filesystem::path path = std::filesystem::path(expected.path()).replace_filename("EP300.fa");
  input_file file(path);
  fasta_reader reader(file, path);
  std::vector<base> bases;
  REQUIRE(reader.next_record());
  reader.read(bases, bases.max_size());
  return bases;
}

std::string as_fasta(const std::vector<base>& bases, const char* letters = "ACGTN") {
  std::string text = ">gene\n";
  for (const base code : bases) text += letters[static_cast<int>(code)];
  return text;
}

}  // namespace

TEST_CASE("a safetensors file may have null metadata, and tensors that touch or are empty") {
  const auto [begin, end] = GENERATE(std::pair(0, 2), std::pair(4, 6), std::pair(2, 2), std::pair(3, 3));
  const scratch_file file("two.safetensors", two_tensors(begin, end));
  const example::safetensors opened(file.path());
  CHECK(opened.tensor<1>("a").size() == end - begin);
  CHECK(opened.tensor<1>("b").load<int>(1) == 4);
}

TEST_CASE("a safetensors file whose tensors overlap is refused") {
  const auto [begin, end] =
      GENERATE(std::pair(0, 3), std::pair(3, 6), std::pair(2, 4), std::pair(0, 6), std::pair(2, 3));
  const scratch_file file("two.safetensors", two_tensors(begin, end));
  CHECK_THROWS_WITH(example::safetensors(file.path()),
                    ContainsSubstring("'a'") && ContainsSubstring("'b'") && ContainsSubstring("overlap at byte"));
}

TEST_CASE("a model takes its dilations, epsilon and slope from the metadata") {
  const model network = load(tiny_model().bytes());
  REQUIRE(network.stages.size() == 6);
  CHECK(network.reach == 12);
  CHECK(network.stages[3].dilation == 3);
  CHECK(network.stages[3].epsilon == 1e-3);
  CHECK(network.stages[3].before.kind == tw::activation_kind::leaky_relu);
  CHECK(network.stages[3].before.negative_slope == 0.1F);
  CHECK(network.stages[3].residual == 0);
}

TEST_CASE("a broken model file is reported with its name and the cause") {
  tiny_model broken;
  const std::string whole = broken.bytes();
  const auto rejects = [](const std::string& bytes, const char* cause) {
    CHECK_THROWS_WITH(load(bytes), ContainsSubstring("model.safetensors: ") && ContainsSubstring(cause));
  };
  rejects(whole.substr(0, 5), "inside the header's length; the file is truncated");
  rejects(whole.substr(0, 50), "ends at byte 50, inside a header");
  rejects(whole.substr(0, whole.size() - 1), "before the end of tensor 'unit.0.conv2.weight'");
  rejects(">gene\nACGTACGTACGT\n", "this is not a safetensors file");
  rejects(std::string(whole).replace(8, 1, "?"), "the header is malformed");
  SECTION("a shape") {
    broken.shapes["unit.0.conv2.weight"] = {2, 3, 5};
    rejects(broken.bytes(), "axis 1 of tensor 'unit.0.conv2.weight' is 3 long; expected 2");
  }
  SECTION("a missing tensor") {
    broken.shapes.erase("head.bias");
    rejects(broken.bytes(), "there is no tensor 'head.bias'");
  }
  SECTION("the metadata") {
    broken.metadata = R"("dilations":"3,3","bn_eps":"1e-3","negative_slope":"0")";
    rejects(broken.bytes(), "lists 2 residual units, but the file has fewer");
    broken.metadata = R"("dilations":"3","bn_eps":"small","negative_slope":"0")";
    rejects(broken.bytes(), "'bn_eps' is 'small'");
    broken.metadata = R"("dilations":"3")";
    rejects(broken.bytes(), "the metadata has no 'bn_eps'");
  }
}

TEST_CASE("SpliceAI's logits on EP300 match in fp32", "[gpu]") {
  REQUIRE_GPU();
  const example::safetensors expected = support::data_file("splice_ep300");
  const example::safetensors file = support::data_file("spliceai_10k");
  const model network = read_model(file);
  const std::vector<base> bases = read_ep300(expected);
  const auto length = static_cast<tw::index_t>(bases.size());
  support::host_pool cpu;
  const auto one_hot = cpu.normal({1, input_channels, length + 2 * network.reach}, 0);
  for (tw::index_t i = 0; i < length; ++i) {
    if (bases[i] != base::unknown) one_hot(0, static_cast<int>(bases[i]), network.reach + i) = 1;
  }

  example::device_memory memory;
  support::device_pool gpu;
  tw::dilated_conv_stack_options options;
  options.force_portable = GENERATE(false, true);
  const auto stack = example::unwrap(tw::dilated_conv_stack<float>::create(upload_stages(network, memory), options));
  tw::dilated_conv_stack_args<float> args;
  args.x = gpu.upload<float>(one_hot);
  args.outputs = {gpu.poisoned<float>({1, classes, one_hot.extent(2)})};
  REQUIRE_OK(stack.run(args, gpu.workspace(stack.workspace_bytes(args))));
  const auto logits = args.outputs[0].select(0, 0).slice(1, network.reach, length).transposed();
  CHECK(support::relative_error(cpu.copy(logits), expected.tensor<2>("logits")) < 1e-5);
  CHECK(gpu.guards_intact());
}

TEST_CASE("exactly the annotated sites of EP300 are found, however it is cut and on either strand", "[gpu]") {
  REQUIRE_GPU();
  const example::safetensors expected = support::data_file("splice_ep300");
  const std::vector<base> bases = read_ep300(expected);
  scorer_options options;
  options.precision = GENERATE("fp32", "tf32", "fp16", "bf16");
  const site_map whole = find_sites(as_fasta(bases), options, bases.size());
  REQUIRE(whole.size() == 60);
  for (const bool is_donor : {false, true}) {
    const tw::any_view<1> annotated = expected.tensor<1>(is_donor ? "donors" : "acceptors");
    for (tw::index_t i = 0; i < annotated.size(); ++i)
      CHECK(whole.count({annotated.load<long long>(i) + 1, is_donor, false}) == 1);
  }
  CHECK(find_sites(as_fasta(bases), options, 9973) == whole);

  options.both_strands = true;
  const site_map mirrored = find_sites(as_fasta({bases.rbegin(), bases.rend()}, "TGCAN"), options, 30000);
  for (const auto& [site, probability] : whole) {
    const auto found =
        mirrored.find({static_cast<long long>(bases.size()) + 1 - std::get<0>(site), std::get<1>(site), true});
    REQUIRE(found != mirrored.end());
    CHECK(found->second == probability);
  }
}
