// What the agent says to Kubernetes, with a stand-in for the API server.
#include "absl/strings/escaping.h"
#include "agent/kubernetes/admission.h"
#include "agent/kubernetes/config_map.h"
#include "agent/kubernetes/events.h"
#include "agent/kubernetes/keeper.h"
#include "agent/kubernetes/uninstall.h"
#include "tests/agent/fixture.h"

namespace rdmashim::test {
namespace {

using nlohmann::json;
using testing::HasSubstr;

json Reviewed(const std::string& kind, const json& object) {
  const json request = {
      {"request", {{"uid", "7"}, {"kind", {{"kind", kind}}}, {"object", object}}}};
  const json answer = json::parse(agent::Review(request.dump()).value_or("{}"));
  EXPECT_EQ(answer.at("response").at("uid"), "7");
  return answer["response"];
}

TEST(Admission, GivesAPodTheClassAndNothingElse) {
  const json pod = {{"spec", {{"hostPID", true}}}};
  std::string patch;
  ASSERT_TRUE(absl::Base64Unescape(Reviewed("Pod", pod).value("patch", ""), &patch));
  EXPECT_EQ(pod.patch(json::parse(patch)),
            (json{{"spec", {{"hostPID", true}, {"runtimeClassName", "rdmashim"}}}}));

  const json other = Reviewed("Pod", {{"spec", {{"runtimeClassName", "nvidia"}}}});
  EXPECT_EQ(other["allowed"], true);
  EXPECT_FALSE(other.contains("patch"));
  EXPECT_THAT(other["warnings"].dump(), HasSubstr("RuntimeClass nvidia"));
  EXPECT_FALSE(Reviewed("Pod", {{"spec", {{"os", {{"name", "windows"}}}}}}).contains("patch"));
}

TEST(Admission, IsNotMisledByWhatIsNoReview) {
  for (const std::string& text :
       {std::string("{"), std::string("[]"), std::string(R"({"request": 1})"),
        std::string(100'000, '[') + std::string(100'000, ']')})
    EXPECT_THAT(agent::Review(text).status(), FailsWith("no AdmissionReview"));
}

TEST(Admission, RefusesABadPolicyAndWarnsOfACeilingWithNoLog) {
  const auto review = [](const json& data) { return Reviewed("ConfigMap", {{"data", data}}); };
  const json logged = review({{"policy.toml", "\xef\xbb\xbf[audit]\r\nfile = '/var/log/a'\r\n"}});
  EXPECT_EQ(logged, (json{{"allowed", true}, {"uid", "7"}}));
  EXPECT_THAT(review({{"policy.toml", "audit.file = 'syslog'"}})["warnings"].dump(),
              HasSubstr("no Events"));
  // Each node may have a hosts file of its own.
  EXPECT_EQ(review({{"default.toml", "rdma.peers = 'host:a'"}})["allowed"], true);
  EXPECT_EQ(review({{"default.toml", "rdma.peers = 'host:a'"}, {"hosts", ""}})["allowed"], false);
  const json refused = review({{"namespace.a.toml", "rdma.peer = 'self'"}});
  EXPECT_EQ(refused["allowed"], false);
  EXPECT_THAT(refused["status"].value("message", ""), HasSubstr("tenants/namespace/a.toml:1"));
}

TEST(ConfigMap, TakesOnlyKeysThatSomethingWouldRead) {
  const auto file_of = [](const std::string& key) {
    const auto files = agent::FilesOfConfigMap({{"data", {{key, ""}}}});
    return files.ok() ? files->begin()->first : "none";
  };
  EXPECT_EQ(file_of("policy.toml"), "policy.toml");
  EXPECT_EQ(file_of("namespace.team-1.toml"), "tenants/namespace/team-1.toml");
  EXPECT_EQ(file_of("policies.Job_v1.2.toml"), "policies/Job_v1.2.toml");
  for (const char* key :
       {"namespace.Physics.toml", "namespace.a_b.toml", "namespace..toml", "namespace.a",
        "namespace.a.toml.toml", "policies..x.toml", "policies.../x.toml", ".policy.toml"})
    EXPECT_EQ(file_of(key), "none") << key;
  EXPECT_THAT(agent::FilesOfConfigMap({{"binaryData", {{"policy.toml", "//4="}}}}).status(),
              FailsWith("save its file as UTF-8"));
}

TEST(Chart, NamesThisReleasesImage) {
  const std::string version = Shell(Built("rdmashim") + " --version | cut -d' ' -f2");
  EXPECT_THAT(ReadFile(Source("examples/kubernetes/chart/Chart.yaml")),
              HasSubstr("\nversion: " + version + "appVersion: " + version));
}

// It has every pod that is asked for, and gives its lists one item to a page.
struct StandInApi : agent::Api {
  absl::StatusOr<json> Call(const std::string& method, const std::string& path,
                            const json& body) override {
    if (method == "POST") events.push_back(body);
    if (method == "DELETE") deleted.push_back(path);
    const size_t token = path.find("&continue=");
    if (token == path.npos) {
      return json{{"apiVersion", "v1"},
                  {"kind", "Pod"},
                  {"metadata",
                   {{"namespace", "a"}, {"name", path.substr(path.rfind('/') + 1)}, {"uid", "u"}}}};
    }
    const json& all = path.starts_with("/api/v1/pods") ? pods : nodes;
    const size_t at = std::stoul("0" + path.substr(token + 10));
    return json{{"items", all.empty() ? all : json::array({all[at]})},
                {"metadata", {{"continue", at + 1 < all.size() ? std::to_string(at + 1) : ""}}}};
  }

  json pods = json::array();
  json nodes = json::array();
  std::vector<json> events;
  std::vector<std::string> deleted;
};

TEST(Events, ComeOnlyFromRefusalsAndCutsOfPods) {
  const auto note = [](const std::string& fields) {
    const auto found = agent::NoteOfRecord(R"({"namespace":"a","pod":"p",)" + fields + "}");
    return found ? found->note.reason + ": " + found->note.text : "none";
  };
  EXPECT_EQ(
      note(R"("container":"c","command":"alloc_pd","verdict":"refused","rule":"r","reason":"why")"),
      "RdmaRefused: Refused alloc_pd in container c: why");
  EXPECT_EQ(
      note(R"("command":"open","verdict":"would_refuse","rule":"r","reason":"why","count":9)"),
      "RdmaWouldRefuse: Would refuse open 9 more times: why");
  EXPECT_EQ(
      note(R"("event":"cut","peers":["lid:7"],"reason":"drill","cut":1,"not_taken_back":0)"),
      "RdmaCut: An operator has cut this pod off from lid:7, which ended 1 connection: drill");
  EXPECT_EQ(note(R"("event":"apply","cut":2,"not_taken_back":0)"),
            "RdmaCut: A change of policy has cut 2 connections");
  for (const char* fields :
       {R"("event":"apply","cut":0,"not_taken_back":0)", R"("verdict":"allowed")",
        R"("event":"summary","refusals":[{"rule":"r"}])", R"("verdict":"refused","rule":7)",
        R"("rule":)"})
    EXPECT_EQ(note(fields), "none") << fields;
  EXPECT_FALSE(agent::NoteOfRecord(R"({"job":"7","verdict":"refused","rule":"r"})"));
}

TEST(Events, KeepATenantsTextAsShortPlainText) {
  StandInApi api;
  agent::Events events(api, "node1");
  const std::string text = "\x1b[2J\"}\n\xff" + std::string(5000, 'x');
  ASSERT_THAT(events.OnPod({"a", "p", {"RdmaRefused", text}}, absl::UnixEpoch()), IsOk());
  ASSERT_THAT(events.OnPod({"a", "../../secrets/s", {"RdmaRefused", ""}}, absl::UnixEpoch()),
              IsOk());
  ASSERT_EQ(api.events.size(), 1);
  const std::string shown = api.events[0]["note"];
  EXPECT_THAT(shown, testing::StartsWith(R"(\033[2J"}\n\377xxx)"));
  EXPECT_EQ(shown.size(), agent::Events::kLongestText);
  EXPECT_EQ(api.events[0]["regarding"]["uid"], "u");
}

TEST(Events, AreBoundedForEachPodAndNamespaceAndHideNoOthers) {
  StandInApi api;
  agent::Events events(api, "node1");
  absl::Time now = absl::UnixEpoch();
  const auto made = [&](const std::string& space, const std::string& pod, const char* reason,
                        int times) {
    api.events.clear();
    for (int count = 0; count < times; ++count)
      EXPECT_THAT(events.OnPod({space, pod, {reason, "x"}}, now), IsOk());
    return api.events.size();
  };
  EXPECT_EQ(made("a", "p", "RdmaRefused", 1000), 10);
  EXPECT_EQ(made("a", "p", "RdmaCut", 1), 1);
  size_t of_others = 0;
  for (int pod = 0; pod < 100; ++pod)
    of_others += made("a", "p" + std::to_string(pod), "RdmaRefused", 1);
  EXPECT_EQ(of_others, 40);
  EXPECT_EQ(made("b", "p", "RdmaRefused", 1), 1);
  now += absl::Minutes(5);
  ASSERT_EQ(made("a", "p", "RdmaRefused", 5), 1);
  EXPECT_THAT(api.events[0].value("note", ""), HasSubstr("after 990 that only the audit log has"));
}

using NodeLabel = OnScratchNode;

TEST_F(NodeLabel, StaysReadyForAsLongAsPodsHaveTheClass) {
  // The RuntimeClass has gone.
  struct WithNode : StandInApi {
    absl::StatusOr<json> Call(const std::string& method, const std::string& path,
                              const json& body) override {
      if (path.starts_with(agent::kRuntimeClasses)) return absl::NotFoundError("");
      if (path != "/api/v1/nodes/node1") return StandInApi::Call(method, path, body);
      if (method == "PATCH") node.merge_patch(body);
      return node;
    }
    json node = json::parse(R"({"metadata": {"labels": {"rdmashim.state": "ready"}}})");
  } api;
  api.pods = json::parse(R"([{"metadata": {}, "spec": {"runtimeClassName": "rdmashim"}}])");
  agent::Node node({.home = At("/home")}, Reopen());
  agent::Keeper keeper(api, {"node1", "system", "agent"}, node);
  // Helm makes the class last, so an agent that has installed nothing must keep its sockets.
  keeper.in_use = [](bool /*is_in_use*/) { ADD_FAILURE(); };
  keeper.Step(absl::UnixEpoch());
  EXPECT_EQ(api.node["metadata"]["labels"]["rdmashim.state"], "ready");
  api.pods.clear();
  keeper.Step(absl::UnixEpoch() + absl::Minutes(1));
  EXPECT_TRUE(api.node["metadata"]["labels"].empty());
}

TEST(Uninstall, WaitsForConfinedPodsAndNamesTheNodesThatAreLeft) {
  StandInApi api;
  const auto uninstall = [&] {
    return UninstallFromCluster(api, "system", absl::ZeroDuration(), absl::ZeroDuration());
  };
  api.pods = json::parse(R"([{"metadata": {"namespace": "a", "name": "free"}, "spec": {}},
      {"metadata": {"namespace": "a", "name": "train"}, "spec": {"runtimeClassName": "rdmashim"}}])");
  EXPECT_THAT(uninstall(), FailsWith("run under rdmashim: a/train;"));
  EXPECT_TRUE(api.deleted.empty());

  api.pods.erase(1);
  api.nodes = json::parse(R"([{"metadata": {"name": "down"}}])");
  EXPECT_THAT(uninstall(), FailsWith("not been restored: down;"));
  EXPECT_THAT(api.deleted, testing::ElementsAre(HasSubstr("bindings"), HasSubstr("mutating"),
                                                HasSubstr("runtimeclasses")));
  api.nodes.clear();
  EXPECT_THAT(uninstall(), IsOk());
  EXPECT_THAT(api.deleted.back(),
              testing::EndsWith("/system/leases?labelSelector=rdmashim.address"));
}

}  // namespace
}  // namespace rdmashim::test
