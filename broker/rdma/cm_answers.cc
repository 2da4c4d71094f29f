#include "broker/rdma/cm_answers.h"

#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include <algorithm>

namespace rdmashim::broker {
namespace {

constexpr CmQuestion ProposalFor(verbs::QpState state) {
  return {RDMA_USER_CM_CMD_INIT_QP_ATTR, sizeof(ib_uverbs_qp_attr), static_cast<uint32_t>(state)};
}

// Each event's are a run of these.
constexpr auto kQuestions = std::to_array<CmQuestion>({
    {RDMA_USER_CM_CMD_QUERY, sizeof(rdma_ucm_query_addr_resp), RDMA_USER_CM_QUERY_ADDR},
    {RDMA_USER_CM_CMD_QUERY, sizeof(rdma_ucm_query_addr_resp), RDMA_USER_CM_QUERY_GID},
    {RDMA_USER_CM_CMD_QUERY, sizeof(rdma_ucm_query_path_resp) + 6 * sizeof(ib_path_rec_data),
     RDMA_USER_CM_QUERY_PATH},
    ProposalFor(verbs::QpState::kInit),
    ProposalFor(verbs::QpState::kRtr),
    ProposalFor(verbs::QpState::kRts),
});
static_assert(kQuestions.size() <= std::tuple_size_v<decltype(protocol::CmAnswers::answers)> &&
              std::ranges::max(kQuestions, {}, &CmQuestion::size).size <=
                  sizeof protocol::CmAnswers::Answer::response);

// A resolved route gets no proposal, as until it connects the kernel reads the port's P_Keys anew.
constexpr auto kAfterEvents = std::to_array<std::pair<uint32_t, std::span<const CmQuestion>>>({
    {cm_event::kAddressResolved, std::span(kQuestions).first(2)},
    {cm_event::kRouteResolved, std::span(kQuestions).subspan(2, 1)},
    {cm_event::kConnectRequest, kQuestions},
    {cm_event::kConnectResponse, std::span(kQuestions).last(3)},
});

}  // namespace

std::span<const CmQuestion> QuestionsAfter(uint32_t event) {
  const auto* found = std::ranges::find(kAfterEvents, event, [](auto& row) { return row.first; });
  return found == kAfterEvents.end() ? std::span<const CmQuestion>() : found->second;
}

uint64_t GivenCmAnswers::Clear(size_t place) {
  std::shared_ptr<Session> holder;  // it must not end under the lock
  const MutexLock lock(mutex_);
  holder = std::exchange(places_[place].holder, {}).lock();
  if (holder) holder->mailbox().cm_answers[place].version = 0;
  return places_[place].version = ++last_version_;
}

void GivenCmAnswers::Give(const Asker& asker, uint32_t id, std::span<const CmQuestion> questions,
                          Ask ask) {
  const size_t place = id % kPlaces;
  const uint64_t version = Clear(place);
  decltype(protocol::CmAnswers::answers) answers;
  uint8_t count = 0;
  for (const CmQuestion& question : questions) {
    protocol::CmAnswers::Answer& answer = answers[count];
    answer = {question.command, question.size, question.argument, {}};
    if (ask(question, std::span(answer.response).first(question.size))) ++count;
  }
  const MutexLock lock(mutex_);
  if (count == 0 || places_[place].version != version) return;
  places_[place].holder = asker.session;
  protocol::CmAnswers& given = asker.session->mailbox().cm_answers[place];
  std::tie(given.id, given.fd, given.tag, given.count) = std::tie(id, asker.fd, asker.tag, count);
  std::copy_n(answers.begin(), count, given.answers.begin());
  given.version = version;
}

void GivenCmAnswers::TakeBack(uint32_t id) { Clear(id % kPlaces); }

void GivenCmAnswers::TakeBackAll() {
  for (size_t place = 0; place < kPlaces; ++place) Clear(place);
}

}  // namespace rdmashim::broker
