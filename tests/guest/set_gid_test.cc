// Under rdma.set.gid, /sys, the queries, rdma_cm and the commands agree on one table.
#include <arpa/inet.h>

#include <fstream>

#include "policy/values.h"
#include "tests/guest/devx.h"
#include "tests/guest/outside.h"
#include "tests/guest/rdma.h"
#include "tests/guest/standin.h"

namespace rdmashim::test {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

constexpr const char* kTenantAddress = "10.5.0.1";
constexpr const char* kTenantGid = "rdma.set.gid = '10.5.0.0/16'\n";
constexpr const char* kSetDevice = "rxe_set";
constexpr const char* kSetPort = "/sys/class/infiniband/rxe_set/ports/1/";

// A command line that waits for the GID too.
std::string AddAddress(const std::string& prefix, int index) {
  return "ip address add " + prefix + " dev set0; until grep -q '[1-9a-f]' " + kSetPort + "gids/" +
         std::to_string(index) + "; do sleep 0.05; done;";
}

// A port that has a link-local address, an IPv6 one, and then IPv4 ones up to the tenant's at 5.
class SetGid : public GuestTest {
  const HostChange device_{
      "ip link add set0 type dummy; ip link set set0 up; rdma link add rxe_set type rxe netdev "
      "set0;"
      "chmod 666 /dev/infiniband/uverbs*;" +
          AddAddress("fd00::1/64 nodad", 1) + AddAddress("10.2.0.1/24", 2) +
          AddAddress("10.3.0.1/24", 3) + AddAddress("10.4.0.1/24", 4) +
          AddAddress("10.5.0.1/24", 5),
      "rdma link delete rxe_set; ip link delete set0"};
};
INSTANTIATE_TEST_SUITE_P(, SetGid, testing::Values(User::kNobody), UserName);

using ShownGids = std::map<unsigned, std::string>;

std::string TextOfGid(const ibv_gid& gid) { return policy::FormatAddress(std::to_array(gid.raw)); }

// By each of the three ways to read it, which must agree.
ShownGids ReadGidTable(ibv_context* context) {
  ShownGids by_entry;
  ShownGids by_table;
  ShownGids by_files;
  for (unsigned index = 0; index < 9; ++index) {
    if (ibv_gid_entry entry{}; ibv_query_gid_ex(context, 1, index, &entry, 0) == 0) {
      by_entry[entry.gid_index] = TextOfGid(entry.gid);
      EXPECT_EQ(entry.gid_type, IBV_GID_TYPE_ROCE_V2);
    }
    const auto read = [&](const std::string& table) {
      std::string line;
      std::getline(std::ifstream(kSetPort + table + std::to_string(index)), line);
      return line;
    };
    ibv_gid gid{};
    EXPECT_EQ(inet_pton(AF_INET6, read("gids/").c_str(), gid.raw), 1);
    if (gid.global.interface_id != 0) by_files[index] = TextOfGid(gid);
    EXPECT_EQ(read("gid_attrs/types/"), by_files.contains(index) ? "RoCE v2" : "");
    EXPECT_EQ(read("gid_attrs/ndevs/"), by_files.contains(index) ? "set0" : "");
  }
  std::array<ibv_gid_entry, 16> entries{};
  const ssize_t count = ibv_query_gid_table(context, entries.data(), entries.size(), 0);
  for (const ibv_gid_entry& one : std::span(entries).first(std::max<ssize_t>(count, 0)))
    by_table[one.gid_index] = TextOfGid(one.gid);
  EXPECT_EQ(by_table, by_entry);
  EXPECT_EQ(by_files, by_entry);
  return by_entry;
}

ShownGids AtFourIndexes(const std::string& address) {
  return {{0, address}, {1, address}, {2, address}, {3, address}};
}

// Connects a QP to itself at the tenant's address, and returns the errno, or -1 if a write is lost.
// It is accepted only if it comes from that address.
int WriteFromIndex(ibv_context* context, uint8_t index) {
  ibv_cq* cq = ibv_create_cq(context, 4, nullptr, nullptr, 0);
  ibv_qp* qp = CreateQp(ibv_alloc_pd(context), cq);
  ibv_ah_attr path = PathTo(kTenantAddress);
  path.grh.sgid_index = index;
  EXPECT_EQ(MoveToInit(qp, IBV_ACCESS_REMOTE_WRITE), 0);
  if (const int error = MoveToRtr(qp, qp->qp_num, path)) return error;
  EXPECT_EQ(PathOf(qp).grh.sgid_index, index);
  EXPECT_EQ(MoveToRts(qp) | PostWrite(qp), 0);
  const bool has_arrived = Eventually(
      [&] {
        ibv_qp_attr state{};
        ibv_qp_init_attr made{};
        return ibv_query_qp(qp, &state, IBV_QP_RQ_PSN, &made) == 0 && state.rq_psn == 1;
      },
      std::chrono::seconds(1));
  ibv_destroy_qp(qp);
  return has_arrived ? 0 : -1;
}

TEST_P(SetGid, OneAddressIsAtTheFirstFourIndexesAndNoOtherAnywhere) {
  const Outcome outcome = NativeAndConfined(kTenantGid, [](bool confined) {
    ibv_context* context = OpenDevice(kSetDevice);
    const ShownGids table = ReadGidTable(context);
    EXPECT_EQ(table.at(3), confined ? kTenantAddress : "10.3.0.1");
    EXPECT_EQ(table == AtFourIndexes(kTenantAddress), confined);
    EXPECT_EQ(WriteFromIndex(context, 3), confined ? 0 : -1);
    EXPECT_EQ(WriteFromIndex(context, confined ? 0 : 5), 0);
    if (confined) {
      EXPECT_EQ(WriteFromIndex(context, 4), ENODATA);
    }
  });
  EXPECT_THAT(outcome.Messages(), testing::ElementsAre(HasSubstr(
                                      "GID index 4 of port 1 of rxe_set is empty; choose GID "
                                      "index 0, 1, 2 or 3 (10.5.0.1)")));
}

TEST_P(SetGid, ItFollowsAnAddressToAnotherIndexAndNeverTakesItsSuccessor) {
  const Outside outside;
  Confined(kTenantGid, [] {
    const auto change = [](const std::string& script) {
      ASSERT_EQ(Outside::Run({"sh", "-ec", script}, User::kRoot).status, 0);
    };
    ibv_context* context = OpenDevice(kSetDevice);
    EXPECT_EQ(WriteFromIndex(context, 3), 0);
    change(std::string("ip address delete 10.5.0.1/24 dev set0; while grep -q '[1-9a-f]' ") +
           kSetPort + "gids/5; do sleep 0.05; done;" + AddAddress("10.9.0.1/24", 5));
    EXPECT_EQ(WriteFromIndex(context, 3), ENODATA);
    EXPECT_THAT(ReadGidTable(context), IsEmpty());
    change(AddAddress("10.5.0.1/24", 6));
    EXPECT_EQ(WriteFromIndex(context, 3), 0);
    EXPECT_EQ(ReadGidTable(context), AtFourIndexes(kTenantAddress));
    // A second one that fits does not take the job's from it.
    change(AddAddress("10.5.1.1/24", 7));
    EXPECT_EQ(ReadGidTable(context), AtFourIndexes(kTenantAddress));
    // rdma_cm notices by itself that the first has gone.
    change(std::string("ip address delete 10.5.0.1/24 dev set0; while grep -q '[1-9a-f]' ") +
           kSetPort + "gids/6; do sleep 0.05; done");
    rdma_cm_id* id = CreateId(rdma_create_event_channel());
    ASSERT_EQ(rdma_resolve_addr(id, nullptr, SocketAddress("10.2.0.9", 1).get(), 5000), 0);
    ASSERT_EQ(NextEvent(id->channel), RDMA_CM_EVENT_ADDR_RESOLVED);
    EXPECT_STREQ(inet_ntoa(id->route.addr.src_sin.sin_addr), "10.5.1.1");
  });
}

TEST_P(SetGid, ItHoldsOnADeviceThatIsRenamedWhileItIsOpen) {
  const Outside outside;
  Confined(kTenantGid, [] {
    const auto rename = [](const char* from, const char* to) {
      EXPECT_EQ(Outside::Run({"rdma", "dev", "set", from, "name", to}, User::kRoot).status, 0);
    };
    ibv_context* context = OpenDevice(kSetDevice);
    rename(kSetDevice, "rxe_renamed");
    EXPECT_EQ(WriteFromIndex(context, 3), 0);
    rename("rxe_renamed", kSetDevice);
  });
}

TEST_P(SetGid, AutoTakesTheNamespacesIpv4AddressAndSaysWhereNoneOrSeveralFit) {
  const Scratch folder;
  const auto check = [&](const std::string& gid) {
    return Rdmashim({"check", folder.Write("policy.toml", "rdma.set.gid = " + gid)}).out;
  };
  EXPECT_THAT(check("'auto'"),
              HasSubstr("192.0.2.1 at GID index 0, 1, 2, 3; the host has it at 1, on rd0"));
  const char* const several =
      "several GIDs of port 1 of rxe_set fit rdma.set.gid: 10.2.0.1, 10.3.0.1, 10.4.0.1, 10.5.0.1;";
  EXPECT_THAT(check("'auto'"), HasSubstr(several));
  EXPECT_THAT(check("['auto', 'fc00::/6']"), HasSubstr("fd00::1 at GID index")) << "not fe80::";
  EXPECT_THAT(check("['auto', '10.3.0.0/16', 'fd00::/8']"), HasSubstr("10.3.0.1 at GID index"));
  EXPECT_THAT(check("'10.8.0.0/16'"),
              testing::ContainsRegex("no GID of port 1 of rxe_set fits "
                                     "rdma.set.gid, and it has .*10.5.0.1"));
  EXPECT_THAT(Execute({.argv = {"true"}, .policy = "rdma.set.gid = 'auto'"}).err,
              HasSubstr(several));
  EXPECT_THAT(Execute({.argv = {"true"}, .policy = kTenantGid}).err, IsEmpty());
  EXPECT_THAT(Execute({.argv = {"true"}, .policy = "rdma.set.gid = '10.8.0.0/16'"}).err,
              HasSubstr("no GID of port 1 of rxe0 fits"));

  const HostChange pod(
      "ip netns add set; ip link add set1 link set0 netns set type macvlan;"
      "ip -n set address add 10.6.0.1/24 dev set1; ip -n set link set set1 up",
      "ip -n set link delete set1; ip netns delete set");
  EXPECT_THAT(Shell("nsenter --net=/run/netns/set " + Built("rdmashim") + " check " +
                    folder.Write("auto.toml", "rdma.set.gid = 'auto'")),
              testing::AllOf(HasSubstr("no GID of port 1 of rxe0 fits"),
                             testing::Not(HasSubstr("several"))));
}

TEST_P(SetGid, RdmaCmSendsFromItAndProposesItsIndex) {
  const Outcome outcome = NativeAndConfined(kTenantGid, [](bool confined) {
    const CmPair pair({kTenantAddress, FreshPort()});
    for (rdma_cm_id* id : {pair.client, pair.server}) {
      ibv_qp_attr proposed = {};
      proposed.qp_state = IBV_QPS_RTR;
      int mask = 0;
      ASSERT_EQ(rdma_init_qp_attr(id, &proposed, &mask), 0);
      EXPECT_EQ(proposed.ah_attr.grh.sgid_index, confined ? 0 : 5);
      EXPECT_EQ(PathOf(id->qp).grh.sgid_index, confined ? 0 : 5);
    }
    // The route to another of the port's networks has that one's address.
    rdma_cm_id* routed = CreateId(rdma_create_event_channel());
    ASSERT_EQ(rdma_resolve_addr(routed, nullptr, SocketAddress("10.2.0.9", 1).get(), 5000), 0);
    ASSERT_EQ(NextEvent(routed->channel), RDMA_CM_EVENT_ADDR_RESOLVED);
    EXPECT_STREQ(inet_ntoa(routed->route.addr.src_sin.sin_addr),
                 confined ? kTenantAddress : "10.2.0.1");

    rdma_cm_id* bound = CreateId(rdma_create_event_channel());
    ASSERT_EQ(rdma_bind_addr(bound, SocketAddress("10.2.0.1", 0).get()), 0);
    EXPECT_EQ(Connect(bound, {"10.2.0.1", FreshPort()}), confined ? EADDRNOTAVAIL : 0);

    rdma_cm_id* member = CreateId(rdma_create_event_channel(), RDMA_PS_UDP);
    ASSERT_EQ(rdma_bind_addr(member, SocketAddress(kTenantAddress, 0).get()), 0);
    ASSERT_EQ(rdma_join_multicast(member, SocketAddress("239.1.1.1", 0).get(), nullptr), 0);
    rdma_cm_event* joined = nullptr;
    ASSERT_EQ(rdma_get_cm_event(member->channel, &joined), 0);
    EXPECT_EQ(joined->param.ud.ah_attr.grh.sgid_index, confined ? 0 : 5);
  });
  EXPECT_THAT(outcome.Messages(),
              testing::ElementsAre(HasSubstr("its address is 10.2.0.1, and rdma.set.gid gives the "
                                             "job 10.5.0.1 on rxe_set")));
}

TEST_P(SetGid, ApplyBringsItToAProcessThatRunsAndAuditModeOnlyLogsIt) {
  const Outside outside;
  const Outcome outcome = Confined(std::string("mode = 'audit'\n") + kTenantGid, [] {
    ibv_context* context = OpenDevice(kSetDevice);
    EXPECT_EQ(ReadGidTable(context).size(), 6);
    ibv_qp* qp = CreateQp(ibv_alloc_pd(context), ibv_create_cq(context, 4, nullptr, nullptr, 0));
    ibv_ah_attr path = PathTo("10.3.0.1");
    path.grh.sgid_index = 3;
    ASSERT_EQ(MoveToInit(qp) | MoveToRtr(qp, qp->qp_num, path), 0);
    const Json kept = Json::parse(Outside::Apply(kTenantGid, {"--json"}).out)["old_paths"];
    ASSERT_EQ(kept.size(), 1);
    EXPECT_EQ(std::pair(kept[0]["source"], kept[0]["rule"]),
              std::pair(Json("10.3.0.1"), Json("rdma.set.gid")));
    EXPECT_EQ(ReadGidTable(context), AtFourIndexes(kTenantAddress));
    EXPECT_EQ(WriteFromIndex(context, 3), 0);
  });
  EXPECT_THAT(outcome.err, HasSubstr("rdma.set.gid puts the host's index 5 in place of 3"));
}

RDMASHIM_USER_SUITE(SetGidOnMlx5);

// The stand-in has one GID, so files take the place of a RoCE port's table.
TEST_P(SetGidOnMlx5, FirmwareGetsTheHostsIndexWhichIsKeptWhereTheLibraryWritesIt) {
  const StandIns stand_ins("580.142", "roce=1");
  const std::string port = "cd /sys/class/infiniband/standin0/ports/1;";
  const HostChange table(
      port +
          "mount -t tmpfs tmpfs gids; mount -t tmpfs tmpfs gid_attrs/types;"
          "echo ::ffff:10.5.0.1 | tee gids/4 >gids/5; echo ::ffff:10.3.0.1 >gids/3;"
          "cd gid_attrs/types; echo IB/RoCE v1 >4; echo RoCE v2 | tee 3 >5",
      port + "umount gids gid_attrs/types");
  const auto given_for = [](uint64_t index) {
    const std::string field = "primary_address_path.src_addr_index";
    const int error =
        DevxQp(OpenDevx())
            .Modify("INIT2RTR_QP", {{"primary_address_path.rgid_rip", 5}, {field, index}});
    return error != 0 ? -error : static_cast<int>(LastInbox().Get(field));
  };
  NativeAndConfined(kTenantGid, [&](bool confined) {
    EXPECT_EQ(given_for(3), confined ? 5 : 3);
    EXPECT_EQ(given_for(4), confined ? -ENODATA : 4);
    const std::string index = "roce_address_index";
    Box answer;
    for (const int asked : {4, 3}) {
      ASSERT_EQ(General(OpenDevx(), Box("QUERY_ROCE_ADDRESS", {{index, asked}}), &answer), 0);
      EXPECT_EQ(answer.Get("source_l3_address") == 0, confined && asked == 4);
    }
    EXPECT_EQ(LastInbox().Get(index), confined ? 5 : 3);
  });
  const std::string with_datagrams = std::string("rdma.qp_types = ['rc', 'ud']\n") + kTenantGid;
  Confined(with_datagrams, [&] {
    EXPECT_EQ(given_for(3), -ENODATA);
    EXPECT_EQ(given_for(5), 5);
  });
  const Scratch folder;
  EXPECT_THAT(Rdmashim({"check", folder.Write("policy.toml", with_datagrams)}).out,
              testing::AllOf(HasSubstr("10.5.0.1 at GID index 5;"),
                             HasSubstr("on standin0, rdma.set.gid keeps the host's index")));
}

}  // namespace
}  // namespace rdmashim::test
