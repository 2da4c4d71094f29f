// `rdmashim top`.
#include <poll.h>
#include <sys/eventfd.h>

#include <iostream>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/failure.h"
#include "base/threads.h"
#include "cli/reports.h"
#include "cli/status_report.h"
#include "cli/top_view.h"

#define NCURSES_NOMACROS
#include <curses.h>

namespace rdmashim::cli {
namespace {

absl::StatusOr<Answers> AskForTraffic(const Asker& ask) {
  return ask(std::nullopt, control::StatusRequest{.with_traffic = true});
}

// Of the node whose brokers have spent most.
absl::Duration BrokersCpuTime(const Answers& answers) {
  std::map<std::string, uint64_t> by_node;
  uint64_t most = 0;
  for (const control::Reply& reply : answers.replies) {
    // Any user can pose as a broker, and must not be able to freeze the screen.
    const uint64_t claimed = reply.answer.ok() ? StatusIn(reply).cost_us : 0;
    most = std::max(most, by_node[NodeOf(reply.entry)] += std::min<uint64_t>(claimed, 1'000'000));
  }
  return absl::Microseconds(most);
}

absl::Duration OwnCpuTime() {
  timespec time{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return absl::DurationFromTimespec(time);
}

// Asks the brokers on a thread of its own, so that keys work meanwhile.
struct Poller {
  [[noreturn]] void Run(const Asker& ask, absl::Duration interval) {
    // Watching is to take a twenty-fifth of a core at most, the brokers' part included.
    constexpr int kIdleShare = 25;
    BlockAllSignals();  // so that a resize wakes the thread that draws
    while (true) {
      const absl::Time began = absl::Now();
      absl::Duration cost = -OwnCpuTime();
      const absl::StatusOr<Answers> answers = AskForTraffic(ask);
      auto fresh = answers.ok() ? std::make_shared<const TopView>(*answers, names)
                                : std::make_shared<const TopView>(answers.status());
      cost += OwnCpuTime() + (answers.ok() ? BrokersCpuTime(*answers) : absl::ZeroDuration());
      const absl::Duration wait = std::max(interval, std::min(kIdleShare * cost, absl::Minutes(1)));
      {
        const std::lock_guard lock(mutex);
        view = std::move(fresh);
        period = wait;
      }
      eventfd_write(changed.get(), 1);
      absl::SleepFor(began + wait - absl::Now());
    }
  }

  PeerNames names;
  const UniqueFd changed{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::mutex mutex;
  std::shared_ptr<const TopView> view;
  absl::Duration period;
};

// What does not fit is cut off.
void PutLine(ssize_t row, const std::string& text) {
  mvaddnstr(static_cast<int>(row), 0, text.c_str(), COLS);
}

// `first` is the first of the lines that scroll, and is kept within them.
void DrawTop(Poller& poller, const TopLayout& layout, ssize_t& first) {
  std::unique_lock lock(poller.mutex);
  const std::shared_ptr<const TopView> view = poller.view;
  const double seconds = absl::ToDoubleSeconds(poller.period);
  lock.unlock();
  erase();
  PutLine(0, view ? view->Headline() : "Asking the sandboxes...");
  if (view) {
    PutLine(1, absl::StrFormat("q quits; g: by %s; s: sorted by %s; r: %s; every %.3g s",
                               std::string(kTopGroupings[layout.grouping]),
                               std::string(kTopOrders[layout.order]),
                               layout.reversed ? "reversed" : "reverses", seconds));
    const std::vector<std::string> lines = view->Lines(layout);
    PutLine(2, lines[0]);
    mvchgat(2, 0, -1, A_REVERSE, 0, nullptr);
    const ssize_t room = std::max(LINES - 3, 0);
    first = std::max<ssize_t>(std::min(first, std::ssize(lines) - 1 - room), 0);
    for (ssize_t row = 0; row < room && 1 + first + row < std::ssize(lines); ++row) {
      PutLine(3 + row, lines[static_cast<size_t>(1 + first + row)]);
    }
  }
  refresh();
}

void RunTop(Poller& poller, TopLayout layout) {
  cbreak();
  noecho();
  curs_set(0);
  keypad(stdscr, true);
  nodelay(stdscr, true);
  for (ssize_t first = 0;;) {
    DrawTop(poller, layout, first);
    std::array<pollfd, 2> waits = {{{STDIN_FILENO, POLLIN, 0}, {poller.changed.get(), POLLIN, 0}}};
    poll(waits.data(), waits.size(), -1);
    if ((waits[0].revents & (POLLHUP | POLLERR)) != 0) return;
    eventfd_t ignored = 0;
    eventfd_read(poller.changed.get(), &ignored);
    const ssize_t page = std::max(LINES - 4, 1);
    for (int key = 0; (key = getch()) != ERR;) {
      if (key == 'q') return;
      if (key == 'g') layout.grouping = (layout.grouping + 1) % kTopGroupings.size();
      if (key == 's') layout.order = (layout.order + 1) % kTopOrders.size();
      if (key == 'r') layout.reversed = !layout.reversed;
      if (key == KEY_DOWN || key == KEY_UP) first += key == KEY_DOWN ? 1 : -1;
      if (key == KEY_NPAGE || key == KEY_PPAGE) first += key == KEY_NPAGE ? page : -page;
    }
  }
}

}  // namespace

int Top(const Asker& ask, const TopLayout& layout, double seconds, Output output) {
  const auto poller = std::make_shared<Poller>();
  const bool live =
      output == Output::kText && isatty(STDIN_FILENO) != 0 && isatty(STDOUT_FILENO) != 0;
  if (SCREEN* const terminal = live ? newterm(nullptr, stdout, stdin) : nullptr) {
    const absl::Cleanup restore = [terminal] {
      endwin();
      delscreen(terminal);
    };
    if (tigetstr("cup") != nullptr) {  // it can move its cursor
      if (!StartDetached([poller, ask, seconds] { poller->Run(ask, absl::Seconds(seconds)); }))
        return kFailureStatus;
      RunTop(*poller, layout);
      return 0;
    }
  }
  if (live)
    Log(LogLevel::kWarn, "TERM names no terminal that can be drawn on, so this is printed once");
  const absl::StatusOr<Answers> answers = AskForTraffic(ask);
  if (!answers.ok()) return Fail(answers.status());
  const TopView view(*answers, poller->names);
  if (output == Output::kJson) {
    std::cout << Dump(view.json()) << '\n';
  } else {
    std::cout << view.Headline() << '\n';
    for (const std::string& line : view.Lines(layout)) std::cout << line << '\n';
  }
  return answers->ReportMissed();
}

}  // namespace rdmashim::cli
