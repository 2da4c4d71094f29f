#include "agent/service/metrics.h"

#include <unistd.h>

#include <ctime>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "base/capture.h"

namespace rdmashim::agent {
namespace {

// A name that ends in _total is a counter's.
void AddMetric(std::string& text, const std::string& name, const absl::AlphaNum& value,
               const char* help) {
  const std::string whole = "rdmashim_agent_" + name;
  absl::StrAppend(&text, "# HELP ", whole, " ", help, "\n# TYPE ", whole,
                  name.ends_with("_total") ? " counter\n" : " gauge\n", whole, " ", value, "\n");
}

uint64_t ResidentBytes() {
  uint64_t mapped = 0;
  uint64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * getpagesize();
}

}  // namespace

std::string AgentMetrics(const TlsLinks* links, const Peering* peering) {
  std::string text;
  const auto add = std::bind_front(AddMetric, std::ref(text));
  add("memory_bytes", ResidentBytes(), "The agent's resident memory.");
  add("cpu_seconds_total", std::to_string(static_cast<double>(clock()) / CLOCKS_PER_SEC),
      "CPU time of the agent, without the programs that it runs.");
  if (links != nullptr) {
    const LinkCounts counts = links->counts();
    add("outgoing_links", counts.outgoing, "Open links to other agents.");
    add("incoming_links", counts.incoming, "Open links from other agents.");
    add("calls_total", counts.calls, "Calls to other agents.");
    add("failed_calls_total", counts.failed_calls, "Calls that got no answer.");
    add("failed_links_total", counts.failed_links,
        "Links that could not be made, or broke under a call.");
    add("refused_handshakes_total", counts.refused_handshakes,
        "Incoming connections that did not prove that they hold the site's key.");
  }
  if (peering != nullptr) {
    const Peering::Counts counts = peering->counts();
    add("sandboxes", counts.sandboxes, "Sandboxes that the agent serves.");
    add("watched_nodes", counts.watched_nodes, "Nodes whose sandboxes it follows.");
    add("questions_total", counts.questions, "Questions about peers from this node's brokers.");
    add("unanswered_questions_total", counts.unanswered,
        "Questions that failed for want of another agent, Slurm or Kubernetes.");
    add("declarations_sent_total", counts.declarations_sent, "Connects declared to other agents.");
    add("declarations_answered_total", counts.declarations_answered,
        "Connects that other agents have declared here.");
    add("holds_taken_over_total", counts.holds_taken_over,
        "Times that a QP was ended because it was aimed at another owner's.");
  }
  return text;
}

Pages::mapped_type MetricsPage(Loop& loop, std::string command, std::function<std::string()> own) {
  return [&loop, command = std::move(command), own = std::move(own)](Done<std::string> answer) {
    const auto status = std::make_shared<Captured>();
    loop.Offload(
        [=] {
          *status = Capture({command, "status", "--prometheus"}, absl::Minutes(1));
        },
        [status, own, answer = std::move(answer)] {
          // 1 means that a broker is dead or did not answer. The metrics are whole then.
          if (status->status == 1) status->status = 0;
          status->out += own();
          answer(status->Output());
        });
  };
}

}  // namespace rdmashim::agent
