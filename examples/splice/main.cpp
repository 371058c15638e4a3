// splice MODEL.safetensors GENES.fa: finds splice sites with a trained SpliceAI model. See docs/splice.md.
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "splice/command_line.hpp"
#include "splice/progress.hpp"

namespace splice_tool {
namespace {

std::ifstream open_fasta(const std::string& path) {
  if (std::filesystem::is_directory(path)) throw example::error(path + ": cannot be read: it is a folder");
  std::ifstream file(path, std::ios::binary);
  if (!file) throw example::error(path + ": cannot be read: " + std::strerror(errno));
  return file;
}

/// Reads a file through, so that a fault in it stops the run before any output. A pipe can be read only once: 0.
long long count_bases(const std::string& path) {
  if (!std::filesystem::is_regular_file(path)) return 0;
  constexpr std::size_t piece = 1 << 16;
  std::ifstream file = open_fasta(path);
  fasta_reader reader(file, path);
  long long total = 0;
  for (std::vector<base> bases; reader.next_record();) {
    for (; reader.read(bases, piece) > 0; bases.clear()) total += static_cast<long long>(bases.size());
  }
  return total;
}

int run(command_line flags) {
  if (flags.help) return std::fputs(usage, stdout) < 0 ? 1 : 0;
  const example::safetensors model_file(flags.model_path);
  const model network = read_model(model_file);
  const bool piped = flags.fasta_path == "-";
  const long long total_bases = piped ? 0 : count_bases(flags.fasta_path);
  std::ifstream file = piped ? std::ifstream() : open_fasta(flags.fasta_path);
  fasta_reader reader(piped ? std::cin : file, piped ? "standard input" : flags.fasta_path);

  if (!example::gpu_present()) throw example::error("splice needs a GPU, and none was found");
  flags.scoring.longest_window = static_cast<tw::index_t>(flags.chunk) + 2 * network.reach;
  const window_scorer score = make_scorer(network, flags.scoring);

  progress_bar progress(total_bases);
  scan_callbacks callbacks;
  callbacks.on_site = [&](const std::string& record, long long position, const hit& found) {
    const char* strand = !flags.scoring.both_strands ? "" : found.is_reverse ? "\t-" : "\t+";
    progress.clear();
    std::printf("%s\t%lld\t%s\t%.6f%s\n", record.c_str(), position, found.is_donor ? "donor" : "acceptor",
                static_cast<double>(found.probability), strand);
  };
  callbacks.on_progress = [&](long long bases) {
    if (std::fflush(stdout) != 0) throw example::error(std::string("cannot write the sites: ") + std::strerror(errno));
    progress.update(bases);
  };
  const scan_totals totals = scan(reader, static_cast<std::size_t>(network.reach), flags.chunk, score, callbacks);

  const double seconds = progress.seconds();
  progress.clear();
  std::fprintf(stderr, "%lld sites in %lld bases of %lld record%s; %.3f s in %s, %.0f bases a second\n", totals.sites,
               totals.bases, totals.records, totals.records == 1 ? "" : "s", seconds, flags.scoring.precision.c_str(),
               static_cast<double>(totals.bases) / seconds);
  return 0;
}

}  // namespace
}  // namespace splice_tool

int main(int argc, char** argv) {
  return example::guarded_main([&] {
    std::ios::sync_with_stdio(false);  // gives std::cin a buffer
    return splice_tool::run(splice_tool::parse_command_line({argv + 1, argv + argc}));
  });
}
