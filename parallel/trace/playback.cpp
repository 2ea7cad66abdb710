#include "parallel/trace/playback.h"

#include <fmt/format.h>

#include <cmath>
#include <cstring>
#include <map>

#include "core/random.h"

namespace titanite {
namespace {

constexpr int64_t effort_of_call = 20;  // where a kernel or a message is 1; it also stands for the memory that is kept

// Of one rank. Beyond these a plan would take minutes, or its counts would overflow.
constexpr int64_t most_effort = 50'000'000;
constexpr int64_t most_flops = 2'000'000'000'000'000'000;

class Player {
public:
    Player(const std::vector<Trace>& traces, Wires wires) : wires_(wires) {
        ranks_.reserve(traces.size());
        for (const Trace& trace : traces) {
            Rank& rank = ranks_.emplace_back(Rank{trace});
            rank.played.calls.resize(trace.calls.size());
            rank.matched.resize(trace.messages.size());
            rank.lanes_free.resize(trace.groups.size());
            by_number_[trace.rank] = &rank;
        }
        for (Rank& rank : ranks_) {
            for (const NamedGroup& group : rank.trace.groups) rank.meetings.push_back(&meeting_of(group.ranks));
        }
    }

    std::vector<PlayedRank> play() {
        for (Rank& rank : ranks_) runnable_.push_back(&rank);
        while (!runnable_.empty()) {
            Rank& rank = *runnable_.back();
            runnable_.pop_back();
            run(rank);
        }
        std::vector<std::string> stuck;
        for (const Rank& rank : ranks_) {
            if (rank.current >= 0 && stuck.size() < 8) stuck.push_back(describe(rank));
        }
        if (!stuck.empty()) fail(fmt::format("the step would hang: {}", fmt::join(stuck, "; ")));
        std::vector<PlayedRank> played;
        played.reserve(ranks_.size());
        for (Rank& rank : ranks_) played.push_back(std::move(rank.played));
        return played;
    }

private:
    struct Meeting;

    struct Rank {
        const Trace& trace;
        PlayedRank played;
        std::vector<Meeting*> meetings;  // for its groups
        size_t next_event = 0;
        double delay = 0;  // all its stalls so far

        int current = -1;  // the call that it is blocked in
        double ready = 0;  // when that could start, for this rank's part
        int unmatched = 0;
        std::vector<bool> matched;  // for each message

        // Collectives take turns on a wire. Messages between pairs are small, and take turns only within their group.
        std::array<double, 2> wires_free{};
        std::vector<double> lanes_free;

        const Trace::Call& call() const { return trace.calls[current]; }
        Meeting* meeting() const { return meetings[call().group]; }
        double& free_at() {
            return call().is_collective() ? wires_free[call().crosses_hosts] : lanes_free[call().group];
        }
    };

    // A group's members that have a trace.
    struct Meeting {
        std::vector<Rank*> members;
        bool is_whole = false;
        size_t arrived = 0;
    };

    Rank* find(int number) const {
        const auto found = by_number_.find(number);
        return found != by_number_.end() ? found->second : nullptr;
    }

    Meeting& meeting_of(const std::vector<int>& numbers) {
        Meeting& meeting = meetings_[numbers];
        if (!meeting.members.empty()) return meeting;
        for (const int number : numbers) {
            if (Rank* member = find(number)) meeting.members.push_back(member);
        }
        meeting.is_whole = meeting.members.size() == numbers.size();
        return meeting;
    }

    // As far as its next call.
    void run(Rank& rank) {
        while (rank.next_event < rank.trace.events.size()) {
            const Trace::Event& event = rank.trace.events[rank.next_event++];
            const double now = event.work + rank.delay;
            if (!event.is_wait) {
                rank.current = event.call;
                rank.ready = std::max(now, rank.free_at());
                return rank.call().is_collective() ? join_collective(rank) : match_messages(rank);
            }
            PlayedCall& call = rank.played.calls[event.call];
            const double copying = wires_ == Wires::when_waited ? rank.trace.calls[event.call].seconds : 0;
            rank.delay += call.stall = std::max(copying, call.span.end - now);
        }
        rank.played.end = rank.trace.work + rank.delay;
    }

    double seconds_of(const Rank& rank) const { return wires_ == Wires::instant ? 0 : rank.call().seconds; }

    void release(Rank& rank, Span span) {
        rank.played.calls[rank.current].span = span;
        rank.free_at() = span.end;
        rank.current = -1;
        runnable_.push_back(&rank);
    }

    void join_collective(Rank& last) {
        Meeting& meeting = *last.meeting();
        if (++meeting.arrived < meeting.members.size()) return;
        meeting.arrived = 0;
        double start = 0;
        double seconds = 0;
        uint64_t tally = 0;
        for (const Rank* member : meeting.members) {
            const Trace::Call& call = member->call();
            if (call.op != last.call().op || call.is_exchange != last.call().is_exchange ||
                (!call.is_exchange && call.input != last.call().input))
                fail(fmt::format("two calls do not pair up: {}; {}", describe(*member), describe(last)));
            start = std::max(start, member->ready);
            seconds = std::max(seconds, seconds_of(*member));
            tally += call.tally;
        }
        if (meeting.is_whole && tally != 0)
            fail("what the members send is not what they expect to receive: " + describe(last));
        for (Rank* member : meeting.members) release(*member, {start, start + seconds});
    }

    // Until it is released, a call's span starts when its last partner so far was ready.
    void match_messages(Rank& rank) {
        const Trace::Call& call = rank.call();
        double& start = rank.played.calls[rank.current].span.start = rank.ready;
        rank.unmatched = call.messages;
        for (int mine = call.first_message; mine < call.first_message + call.messages; mine++) {
            const Trace::Message& message = rank.trace.messages[mine];
            if (Rank* peer = find(message.peer)) {
                const int theirs = find_other_end(rank, message, *peer);
                if (theirs < 0) continue;
                if (peer->trace.messages[theirs].bytes != message.bytes)
                    fail(fmt::format("a message has two sizes: {}; {}", describe(rank), describe(*peer)));
                peer->matched[theirs] = true;
                start = std::max(start, peer->ready);
                double& other_start = peer->played.calls[peer->current].span.start;
                other_start = std::max(other_start, rank.ready);
                if (--peer->unmatched == 0) release(*peer, {other_start, other_start + seconds_of(*peer)});
            }
            rank.matched[mine] = true;
            rank.unmatched--;
        }
        if (rank.unmatched == 0) release(rank, {start, start + seconds_of(rank)});
    }

    // -1 if the peer is not there yet.
    static int find_other_end(const Rank& rank, const Trace::Message& message, const Rank& peer) {
        if (peer.current < 0 || peer.meeting() != rank.meeting()) return -1;
        const Trace::Call& call = peer.call();
        for (int index = call.first_message; index < call.first_message + call.messages; index++) {
            const Trace::Message& other = peer.trace.messages[index];
            if (other.peer == rank.trace.rank && other.is_send != message.is_send && !peer.matched[index]) return index;
        }
        return -1;
    }

    static std::string describe(const Rank& rank) {
        const NamedGroup& group = rank.trace.groups[rank.call().group];
        return fmt::format("rank {}'s call {} is {} in {} [{:.60}], sending {} bytes", rank.trace.rank,
                           rank.current + 1, name_of(rank.call().op), group.name, list_ranks(group.ranks),
                           rank.call().sent);
    }

    [[noreturn]] static void fail(const std::string& problem) {
        throw RunError("{}. This is a fault in titanite; please report it", problem);
    }

    Wires wires_;
    std::vector<Rank> ranks_;
    std::unordered_map<int, Rank*> by_number_;
    std::map<std::vector<int>, Meeting> meetings_;
    std::vector<Rank*> runnable_;
};

}  // namespace

void Tracer::before_kernel(const OpInfo& info) {
    if (++trace_.effort > most_effort || info.flops > most_flops - flops_) {
        throw InputError(
            "the step is too long to plan: a rank has over {:.0e} operations or {:.0e} FLOP. Lower --batch-size or "
            "--seq-len, or raise --ranks",
            1.0 * most_effort, 1.0 * most_flops);
    }
    flops_ += info.flops;
    if (const HostCopy* copy = HostCopy::in(info)) trace_.work += trace_.offload.add(*copy, trace_.work, hardware_);
    const int64_t bytes = bytes_moved(info);
    if (bytes == 0) return;  // nothing is launched
    auto total = std::find_if(trace_.kernels.begin(), trace_.kernels.end(), [&](const KernelTotal& other) {
        return other.name[0] == info.name[0] && std::strcmp(other.name, info.name) == 0;
    });
    if (total == trace_.kernels.end()) total = trace_.kernels.insert(total, {info.name});
    const double seconds = hardware_.kernel_seconds(info, bytes);
    *total += {info.name, 1, hardware_.launches(info), info.flops, bytes, seconds};
    trace_.work += seconds;
}

void Tracer::before_call(const Call& call) {
    trace_.effort += effort_of_call + std::ssize(call.sends) + std::ssize(call.receives);
    trace_.events.push_back({trace_.work, static_cast<int>(trace_.calls.size()), false});
    const int group = number_of(call.group);
    Trace::Call& traced = trace_.calls.emplace_back(Trace::Call{op_of(call), group, call.is_exchange,
                                                                known_[group].neighbours < call.group.size(),
                                                                call.is_collective() ? input_bytes(call) : 0});
    call.is_exchange ? cost_messages(call, traced) : cost_equal_parts(call, traced);
}

void Tracer::after_wait(int64_t number) {
    trace_.events.push_back({trace_.work, static_cast<int>(number - first_call_), true});
}

Trace Tracer::finish() {
    trace_.rank = mesh_.rank();
    trace_.matmul_flops = mesh_.device().take_matmul_flops();
    std::stable_sort(trace_.kernels.begin(), trace_.kernels.end(),
                     [](const KernelTotal& a, const KernelTotal& b) { return a.seconds > b.seconds; });
    trace_.calls.shrink_to_fit();
    trace_.events.shrink_to_fit();
    return std::move(trace_);
}

int Tracer::number_of(const Group& group) {
    for (int number = 0; number < std::ssize(known_); number++) {
        if (known_[number].group == &group) return number;
    }
    const std::vector<int>& ranks = group.ranks();
    const auto neighbours = std::count_if(ranks.begin(), ranks.end(), [&](int rank) { return !is_remote(rank); });
    known_.push_back({&group, static_cast<int>(neighbours)});
    trace_.groups.push_back({name_of(group, mesh_), ranks});
    return static_cast<int>(known_.size()) - 1;
}

// NCCL passes the parts round rings, each of which leaves a host once, so a host's members share what crosses. An
// all-reduce goes round twice, but being small it takes a tree's few hops. Otherwise each part goes straight to each
// member.
void Tracer::cost_equal_parts(const Call& call, Trace::Call& traced) const {
    const int members = call.group.size();
    const int neighbours = known_[traced.group].neighbours;
    const bool in_rings = is_left_to_library(call, transport_);
    const bool sums_all = traced.op == Op::all_reduce;
    const int64_t part = traced.op == Op::reduce_scatter ? traced.input / members
                         : sums_all && in_rings          ? divide_up(2 * traced.input, members)
                                                         : traced.input;
    traced.sent = part * (members - 1);
    traced.across_hosts = !traced.crosses_hosts ? 0
                          : in_rings            ? traced.sent / neighbours
                                                : part * (members - neighbours);

    const double hosts = std::ceil(1.0 * members / neighbours);
    double link_hops = traced.crosses_hosts ? 0 : 1;
    double network_hops = traced.crosses_hosts ? 1 : 0;
    if (in_rings) {
        link_hops = sums_all ? 2 * (neighbours - 1) : members - hosts;
        network_hops = sums_all ? 2 * std::log2(hosts) : hosts - 1;
    }
    traced.seconds = hardware_.transfer_seconds(static_cast<double>(traced.sent - traced.across_hosts),
                                                static_cast<double>(traced.across_hosts), link_hops, network_hops);
}

void Tracer::cost_messages(const Call& call, Trace::Call& traced) {
    static const Random hash(0, "message");
    const std::vector<int>& ranks = call.group.ranks();
    const bool is_collective = traced.is_collective();
    traced.first_message = static_cast<int>(trace_.messages.size());
    std::array<int64_t, 2> most{};  // bytes in either direction, within the host and beyond it
    for (const bool is_send : {true, false}) {
        std::array<int64_t, 2> bytes{};
        std::vector<uint64_t> so_far(is_collective ? ranks.size() : 0);  // a hash of each member's messages
        for (const auto& [member, tensor] : is_send ? call.sends : call.receives) {
            if (tensor.size() == 0) continue;
            bytes[traced.crosses_hosts && is_remote(ranks[member])] += tensor.bytes();
            if (!is_collective) {
                trace_.messages.push_back({ranks[member], is_send, tensor.bytes()});
                continue;
            }
            const uint64_t from = is_send ? call.group.index() : member;
            const uint64_t to = is_send ? member : call.group.index();
            if (so_far[member] == 0) so_far[member] = hash.bits(from << 32 | to);
            so_far[member] = hash.bits(so_far[member] + tensor.bytes());
            traced.tally += is_send ? so_far[member] : -so_far[member];
        }
        if (is_send) std::tie(traced.sent, traced.across_hosts) = std::pair(bytes[0] + bytes[1], bytes[1]);
        most = {std::max(most[0], bytes[0]), std::max(most[1], bytes[1])};
    }
    traced.messages = static_cast<int>(trace_.messages.size()) - traced.first_message;
    if (most[0] + most[1] == 0) return;
    traced.seconds = hardware_.transfer_seconds(static_cast<double>(most[0]), static_cast<double>(most[1]),
                                                most[1] == 0 ? 1 : 0, most[1] == 0 ? 0 : 1);
}

std::vector<PlayedRank> play(const std::vector<Trace>& traces, Wires wires) { return Player(traces, wires).play(); }

Replay::Replay(const Device& device, const Hardware& hardware, const PlayedRank& played)
    : hardware_(hardware), played_(played), first_call_(device.calls) {
    for (const PlayedCall& call : played.calls) times.calls.push_back(call.span);
}

void Replay::before_kernel(const OpInfo& info) {
    const double start = now_;
    if (const HostCopy* copy = HostCopy::in(info)) {  // on the same clock as in the trace, which has no calls' stalls
        now_ += offload_.add(*copy, now_ - stalled_, hardware_);
    }
    now_ += hardware_.kernel_seconds(info, bytes_moved(info));
    times.kernels.push_back({start, now_});
}

}  // namespace titanite
