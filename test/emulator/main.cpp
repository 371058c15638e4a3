// Runs a program's Catch2 cases on the emulated card, each in a process of its own. So a case starts from the same
// state whatever ran before it, a fault ends one case alone, and a case can be cut short in the middle of a kernel.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <catch2/catch_session.hpp>
#include <catch2/catch_test_case_info.hpp>
#include <catch2/internal/catch_test_case_registry_impl.hpp>
#include <catch2/reporters/catch_reporter_event_listener.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>
#include <cstdio>
#include <fstream>
#include <set>
#include <system_error>

#include "emulator/process.hpp"
#include "emulator/settings.hpp"

namespace {

constexpr int all_skipped = 77;
constexpr std::uint64_t units_per_budget = 1'000'000;
constexpr int small_case_allowance = 10;

struct options {
  std::string program;
  std::string cards = emulator::compiled_arch == 90 ? "h100" : emulator::compiled_arch == 80 ? "rtx4090" : "rtx5090";
  unsigned seed = 2;
  unsigned budget = 1000;
  std::string kernel_log;
};

/// What a case's process leaves for this one, in memory that both share.
struct case_record {
  std::uint64_t budget = 0;
  std::atomic<std::uint64_t> work = 0;
  bool failed = false;
  bool ended = false;
  char skip_reason[256] = {};
  const void* kernels[1024] = {};  // in the order of their first launches
  int launched = 0;
  int checked = 0;  // of those, how many were launched by a part of the case that ran to its end
};

case_record* record = nullptr;

void note_skip(const std::string& reason) { reason.copy(record->skip_reason, sizeof record->skip_reason - 1); }

void count_work(std::uint64_t units) {
  const std::uint64_t work = record->work += units;
  if (work <= record->budget || record->budget == 0) return;
  note_skip("over the emulator's budget");
  record->ended = true;
  _exit(0);
}

void note_kernel(const void* kernel) {
  const void** end = record->kernels + record->launched;
  if (end == std::end(record->kernels) || std::find(record->kernels, end, kernel) != end) return;
  record->kernels[record->launched++] = kernel;
}

class outcome_listener : public Catch::EventListenerBase {
 public:
  using EventListenerBase::EventListenerBase;

  void assertionEnded(const Catch::AssertionStats& stats) override {
    const Catch::AssertionResult& result = stats.assertionResult;
    if (result.getResultType() == Catch::ResultWas::ExplicitSkip) note_skip(std::string(result.getMessage()));
    if (!result.isOk()) record->failed = true;
  }

  /// After each section and each generated value.
  void testCasePartialEnded(const Catch::TestCaseStats& /*stats*/, std::uint64_t /*part*/) override {
    record->checked = record->launched;
  }

  void testCaseEnded(const Catch::TestCaseStats& /*stats*/) override { record->ended = true; }
};

CATCH_REGISTER_LISTENER(outcome_listener)

/// The cases that are meant to reach every kernel get more than the others.
std::uint64_t budget_of(const Catch::TestCaseInfo& test, const options& chosen) {
  const auto marks_small = [](const Catch::Tag& tag) { return tag.original == "busy" || tag.original == "sanitize"; };
  const bool is_small = std::any_of(test.tags.begin(), test.tags.end(), marks_small);
  return chosen.budget * units_per_budget * (is_small ? small_case_allowance : 1);
}

/// A filter that matches this name alone.
std::string filter_for(const std::string& name) {
  constexpr std::string_view special = "\\,[]*~\"";
  std::string filter;
  for (const char each : name) {
    if (special.find(each) != std::string_view::npos) filter += '\\';
    filter += each;
  }
  return filter;
}

enum outcome { passed, skipped, failed };

/// Prints a line, and all that the case wrote if it failed.
outcome run_case(Catch::Session& session, const Catch::TestCaseInfo& test, const options& chosen) {
  new (record) case_record{budget_of(test, chosen)};
  const emulator::process_result result = emulator::run_in_process([&] {
    Catch::ConfigData config = session.configData();
    config.testsOrTags = {filter_for(test.name)};
    config.rngSeed = chosen.seed;
    session.useConfigData(config);
    session.run();
  });
  const bool went_wrong = !result.succeeded || record->failed || !record->ended;
  const outcome ending = went_wrong ? failed : record->skip_reason[0] != '\0' ? skipped : passed;
  constexpr const char* words[] = {"passed", "skipped", "FAILED"};
  std::printf("%-8s%6.2f s %6llu  %s", words[ending], result.seconds,
              static_cast<unsigned long long>(record->work / units_per_budget), test.name.c_str());
  if (ending == skipped) std::printf(" (%s)", record->skip_reason);
  if (ending == failed) {
    std::printf("\n%sTo repeat it: %s --cards %s --seed %u --budget 0 \"%s\"\n", result.output.c_str(),
                chosen.program.c_str(), chosen.cards.c_str(), chosen.seed, filter_for(test.name).c_str());
  }
  std::putchar('\n');
  return ending;
}

int run_cases(Catch::Session& session, const options& chosen) {
  const Catch::Config& config = session.config();
  const auto tests = Catch::filterTests(Catch::getAllTestCasesSorted(config), config.testSpec(), config);
  if (tests.empty()) throw std::invalid_argument("no case matches");
  int counts[3] = {};
  std::set<const void*> kernels;
  for (const Catch::TestCaseHandle& handle : tests) {
    const outcome ending = run_case(session, handle.getTestCaseInfo(), chosen);
    ++counts[ending];
    if (ending != failed) kernels.insert(record->kernels, record->kernels + record->checked);
  }
  std::printf("%d passed, %d skipped, %d failed on %s under seed %u\n", counts[passed], counts[skipped], counts[failed],
              chosen.cards.c_str(), chosen.seed);
  if (!chosen.kernel_log.empty()) {
    std::ofstream log(chosen.kernel_log);
    for (const void* kernel : kernels) log << emulator::describe_function(kernel) << '\n';
    if (!log.flush()) throw std::runtime_error("cannot write " + chosen.kernel_log);
  }
  return counts[failed] > 0 ? 1 : counts[passed] > 0 ? 0 : all_skipped;
}

}  // namespace

int main(int count, char** arguments) try {
  using Catch::Clara::Opt;
  options chosen;
  chosen.program = arguments[0];
  Catch::Session session;
  session.cli(
      session.cli() |
      Opt(chosen.cards, "list")["--cards"]("h100, b200, rtx5090 or rtx4090; h100:8 has 8 SMs; of a list, the last") |
      Opt(chosen.seed, "number")["--seed"]("0: asynchronous work is early; 1: late; others: drawn") |
      Opt(chosen.budget, "work")["--budget"]("after which a case is skipped; 0 for no limit") |
      Opt(chosen.kernel_log, "file")["--kernel-log"]("lists the kernels whose results were checked"));
  if (const int error = session.applyCommandLine(count, arguments)) return error;
  const Catch::ConfigData& asked = session.configData();
  if (asked.showHelp || asked.listTests || asked.listTags) return session.run();

  void* shared = mmap(nullptr, sizeof(case_record), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  record = static_cast<case_record*>(shared);
  emulator::settings = {emulator::parse_cards(chosen.cards), chosen.seed, count_work, note_kernel};
  // Every launch has another schedule, so a few runs do here what thousands do on a card.
  setenv("TILEWELD_REPEATS", "1", 0);
  setenv("TILEWELD_BUSY_REPEATS", "2", 0);
  return run_cases(session, chosen);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
