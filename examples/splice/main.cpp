// splice MODEL.safetensors GENES.fa: finds splice sites with a trained SpliceAI model. See docs/splice.md.
#include <filesystem>

#include "common/progress.hpp"
#include "splice/command_line.hpp"
#include "splice/input_file.hpp"
#include "splice/site_writer.hpp"

namespace splice_tool {
namespace {

long long count_bases(const std::string& path) {
  constexpr std::size_t piece = 1 << 16;
  input_file input(path);
  fasta_reader reader(input, input.name());
  long long total = 0;
  for (std::vector<base> bases; reader.next_record();) {
    for (; reader.read(bases, piece) > 0; bases.clear()) total += static_cast<long long>(bases.size());
  }
  return total;
}

int run(command_line flags) {
  if (!flags.help.empty()) return std::fputs(flags.help.c_str(), stdout) < 0 ? 1 : 0;
  const example::safetensors model_file(flags.model_path);
  const model network = read_model(model_file);

  // A fault in the input comes before any output: a file is read through first, and a pipe's sites wait for its end.
  input_file input(flags.fasta_path);
  const bool piped = flags.fasta_path == "-" || !std::filesystem::is_regular_file(flags.fasta_path);
  const long long total_bases = piped ? 0 : count_bases(flags.fasta_path);
  fasta_reader reader(input, input.name());
  site_writer sites(stdout, flags.scoring.both_strands, piped);

  if (!example::gpu_present()) throw example::error("splice needs a GPU, and none was found");
  flags.scoring.longest_window = flags.chunk + 2 * network.reach;
  const scorer gpu = make_scorer(network, flags.scoring);

  example::progress_bar progress(total_bases);
  scan_callbacks callbacks;
  callbacks.on_site = [&](const std::string& record, long long position, const hit& found) {
    progress.clear();
    sites.write(record, position, found);
  };
  callbacks.on_progress = [&](long long bases) {
    sites.flush();
    progress.update(bases, "%.1f million bases", 1e-6 * static_cast<double>(bases));
  };
  const scan_totals totals = scan(reader, network.reach, flags.chunk, gpu.score, callbacks);

  const double seconds = progress.seconds();
  progress.clear();
  sites.finish();
  std::fprintf(stderr, "%lld sites in %lld bases of %lld record%s; %.3f s in %s on the %s path, %.0f bases a second\n",
               totals.sites, totals.bases, totals.records, totals.records == 1 ? "" : "s", seconds,
               flags.scoring.precision.c_str(), name_of(gpu.path), static_cast<double>(totals.bases) / seconds);
  return 0;
}

}  // namespace
}  // namespace splice_tool

int main(int argc, char** argv) {
  return example::guarded_main(
      [&] { return splice_tool::run(splice_tool::parse_command_line({argv + 1, argv + argc})); });
}
