#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "viewer/model/collectives/blame.h"
#include "viewer/model/collectives/calls.h"

namespace rankscope::analysis {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using namespace trace;

Header with_group(const std::string& name, const std::vector<uint32_t>& ranks) {
  Header header;
  Group& group = *header.add_groups();
  group.set_name(name);
  group.mutable_ranks()->Add(ranks.begin(), ranks.end());
  return header;
}

CollectiveCall call(CollectiveKind kind, int64_t rank = 0, int64_t peer = -1) {
  return {.rank = rank,
          .kind = kind,
          .group = "tp",
          .sequence = 5,
          .peer = peer,
          .dtype = DTYPE_F32,
          .send_count = 8,
          .receive_count = 8};
}

TEST(CollectiveKey, TellsApartGroupsOfOneNameAndNotKindsOfCall) {
  const Header low = with_group("tp", {0, 1});
  const Header high = with_group("tp", {2, 3});
  const auto key = key_of(call(COLLECTIVE_KIND_ALL_REDUCE, 0), low);
  ASSERT_TRUE(key);
  EXPECT_EQ(key, key_of(call(COLLECTIVE_KIND_BROADCAST, 1), low));
  EXPECT_NE(key, key_of(call(COLLECTIVE_KIND_ALL_REDUCE, 2), high));
  CollectiveCall next = call(COLLECTIVE_KIND_ALL_REDUCE, 1);
  ++next.sequence;
  EXPECT_NE(key, key_of(next, low));
  EXPECT_THAT(members_of(call(COLLECTIVE_KIND_ALL_REDUCE, 3), high), ElementsAre(2, 3));
}

TEST(CollectiveKey, PairsASendOnlyWithItsReceive) {
  const Header header = with_group("tp", {0, 1, 2});
  const auto send = key_of(call(COLLECTIVE_KIND_SEND, 0, 2), header);
  EXPECT_EQ(send, key_of(call(COLLECTIVE_KIND_RECEIVE, 2, 0), header));
  EXPECT_NE(send, key_of(call(COLLECTIVE_KIND_SEND, 2, 0), header));
  EXPECT_NE(key_of(call(COLLECTIVE_KIND_SEND, 0, -1), header),
            key_of(call(COLLECTIVE_KIND_BARRIER, 0), header));
  EXPECT_THAT(members_of(call(COLLECTIVE_KIND_RECEIVE, 2, 0), header), ElementsAre(0, 2));
}

TEST(CollectiveKey, ACallOnAnUndeclaredGroupMatchesNothing) {
  const Header header = with_group("dp", {0, 1});
  EXPECT_EQ(key_of(call(COLLECTIVE_KIND_ALL_REDUCE), header), std::nullopt);
  EXPECT_THAT(members_of(call(COLLECTIVE_KIND_ALL_REDUCE), header), ElementsAre(0));
}

TEST(Signature, HoldsOnlyWhatMembersMustAgreeOn) {
  struct Case {
    CollectiveKind kind;
    CallSource source;
    bool dtype, send_count, receive_count;
  };
  for (const Case& each : std::initializer_list<Case>{
           {COLLECTIVE_KIND_ALL_REDUCE, CallSource::pytorch, true, true, false},
           {COLLECTIVE_KIND_REDUCE_SCATTER, CallSource::recorder, true, true, false},
           {COLLECTIVE_KIND_ALL_GATHER, CallSource::recorder, true, false, true},
           {COLLECTIVE_KIND_BROADCAST, CallSource::pytorch, true, true, true},
           {COLLECTIVE_KIND_ALL_TO_ALL, CallSource::recorder, true, false, false},
           {COLLECTIVE_KIND_ALL_TO_ALL, CallSource::pytorch, true, false, false},
           {COLLECTIVE_KIND_SCATTER, CallSource::recorder, true, false, false},
           {COLLECTIVE_KIND_SCATTER, CallSource::pytorch, false, false, false},
           {COLLECTIVE_KIND_SEND, CallSource::recorder, true, true, false},
           {COLLECTIVE_KIND_RECEIVE, CallSource::recorder, true, false, true},
           {COLLECTIVE_KIND_SEND, CallSource::pytorch, false, false, false}}) {
    SCOPED_TRACE(CollectiveKind_Name(each.kind));
    CollectiveCall usual = call(each.kind);
    usual.source = each.source;
    const auto matters = [&](auto CollectiveCall::* field, auto value) {
      CollectiveCall changed = usual;
      changed.*field = value;
      return signature_of(changed) != signature_of(usual);
    };
    EXPECT_EQ(matters(&CollectiveCall::dtype, DTYPE_F16), each.dtype);
    EXPECT_EQ(matters(&CollectiveCall::send_count, 9), each.send_count);
    EXPECT_EQ(matters(&CollectiveCall::receive_count, 9), each.receive_count);
    EXPECT_TRUE(matters(&CollectiveCall::kind, COLLECTIVE_KIND_BARRIER));
  }
  EXPECT_EQ(signature_of(call(COLLECTIVE_KIND_SEND)), signature_of(call(COLLECTIVE_KIND_RECEIVE)));
}

TEST(WaitsFor, FollowsTheData) {
  EXPECT_EQ(waits_for(call(COLLECTIVE_KIND_ALL_REDUCE)), WaitsFor::everyone);
  EXPECT_EQ(waits_for({.kind = COLLECTIVE_KIND_ALL_REDUCE}), WaitsFor::nobody);
  EXPECT_EQ(waits_for({.kind = COLLECTIVE_KIND_BARRIER}), WaitsFor::everyone);
  EXPECT_EQ(waits_for(call(COLLECTIVE_KIND_SEND, 0, 1)), WaitsFor::nobody);
  EXPECT_EQ(waits_for(call(COLLECTIVE_KIND_RECEIVE, 1, 0)), WaitsFor::peer);
  EXPECT_EQ(waits_for(call(COLLECTIVE_KIND_BROADCAST, 0, 0)), WaitsFor::nobody);
  EXPECT_EQ(waits_for(call(COLLECTIVE_KIND_BROADCAST, 1, 0)), WaitsFor::peer);
  EXPECT_EQ(waits_for(call(COLLECTIVE_KIND_GATHER, 0, 0)), WaitsFor::everyone);
  EXPECT_EQ(waits_for(call(COLLECTIVE_KIND_GATHER, 1, 0)), WaitsFor::nobody);
  EXPECT_TRUE(waits_for_member(WaitsFor::peer, 3, 3));
  EXPECT_FALSE(waits_for_member(WaitsFor::peer, 3, 2));
}

TEST(WaitsFor, AnAllToAllNeedsEveryoneOnlyIfItsSplitsShowIt) {
  CollectiveCall exchange = call(COLLECTIVE_KIND_ALL_TO_ALL);
  EXPECT_EQ(waits_for(exchange), WaitsFor::everyone);
  exchange.has_empty_split = true;
  EXPECT_EQ(waits_for(exchange), WaitsFor::nobody);
  exchange.has_empty_split = false;
  exchange.source = CallSource::pytorch;
  EXPECT_EQ(waits_for(exchange), WaitsFor::nobody);
}

TEST(Outvoted, TakesMoreThanHalf) {
  EXPECT_THAT(outvoted_ranks({{1}, {0, 2}}), ElementsAre(1));
  EXPECT_THAT(outvoted_ranks({{4}, {0, 1, 2}, {3}}), ElementsAre(3, 4));
  EXPECT_THAT(outvoted_ranks({{0, 1}, {2}, {3}}), IsEmpty());
  EXPECT_THAT(outvoted_ranks({{0, 1}, {2, 3}}), IsEmpty());
  EXPECT_THAT(outvoted_ranks({{0, 1}}), IsEmpty());
}

TEST(WaitGraph, OnlyTheEndOfAChainHoldsUpTheJob) {
  WaitGraph graph;
  graph.add_wait(0, {1, 2});
  graph.add_wait(1, {3});
  graph.add_possible_wait(2);
  graph.add_possible_wait(4);
  EXPECT_THAT(graph.sinks().certain, ElementsAre(3));
  EXPECT_THAT(graph.sinks().possible, ElementsAre(2));
  EXPECT_THAT(graph.sinks_among({0, 4, 5}).certain, ElementsAre(5));
  graph.add_wait(3, {0});
  EXPECT_THAT(graph.sinks().certain, IsEmpty());
}

TEST(WaitGraph, ListsEachRankOnceAtTheWaitThatLacksAMember) {
  WaitGraph graph;
  graph.add_wait(0, {}, "a send");
  graph.add_wait(0, {3}, "a barrier");
  graph.add_wait(1, {3}, "a barrier");
  graph.add_wait(1, {2}, "a receive");
  const auto lines = graph.describe();
  ASSERT_EQ(lines.size(), 1);
  EXPECT_EQ(lines[0].text, "Waiting for rank 3: ranks 0, 1, in a barrier.");
  EXPECT_THAT(graph.awaited(), ElementsAre(2, 3));
}

}  // namespace
}  // namespace rankscope::analysis
