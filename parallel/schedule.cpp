#include "parallel/schedule.h"

#include <algorithm>
#include <deque>
#include <map>
#include <tuple>
#include <utility>

#include "core/error.h"
#include "core/extent.h"

namespace titanite {
namespace {

using enum Work;

// One stage's list. Each kind of work on each chunk takes the micro-batches in order. Some patterns need more of them
// than there are; leaving the surplus out keeps the rest valid.
class List {
public:
    List(int micro_batches, bool training) : micro_batches_(micro_batches), training_(training) {}

    void add(Work work, int chunk) {
        const int micro_batch = next_[{work, chunk}]++;
        if (micro_batch < micro_batches_ && (training_ || work == forward))
            actions.push_back({work, chunk, micro_batch});
    }

    std::deque<Action> actions;

private:
    int micro_batches_;
    bool training_;
    std::map<std::pair<Work, int>, int> next_;
};

// Some forwards to fill the pipeline, then a forward and a backward in turn, then the backwards that are left. GPipe
// fills with all of them, and so keeps every micro-batch's activations; 1F1B fills with one for each later stage.
// Interleaving takes a stage's chunks in turn, each for as many micro-batches as there are stages.
void fill_and_alternate(List& list, const Pipeline& pipeline, int stage, int micro_batches) {
    const int stages = pipeline.stages;
    const int chunks = pipeline.chunks_per_stage;
    const int total = chunks * static_cast<int>(round_up(micro_batches, stages));
    const int later = stages - 1 - stage;
    const int fill = pipeline.schedule == Schedule::gpipe ? total
                     : chunks == 1                        ? later
                                                          : std::min(total, 2 * later + (chunks - 1) * stages);
    for (int turn = 0; turn < total + fill; turn++) {
        if (turn < total) list.add(forward, turn / stages % chunks * stages + stage);
        if (turn >= fill) list.add(backward, (chunks - 1 - (turn - fill) / stages % chunks) * stages + stage);
    }
}

// The zero-bubble V. A stage has one chunk on the way out and one on the way back. Gradients are passed back before the
// weights' are worked out, and at the end those fill the time spent waiting.
void zero_bubble_v(List& list, const Pipeline& pipeline, int stage, int micro_batches) {
    const int stages = pipeline.stages;
    const int total = std::max(micro_batches, 2 * stages - 1);
    const int out = stage;
    const int back = pipeline.chunks() - 1 - stage;
    const auto repeat = [&](int times, std::initializer_list<std::pair<Work, int>> pattern) {
        for (int i = 0; i < times; i++) {
            for (const auto& item : pattern) list.add(item.first, item.second);
        }
    };
    repeat(2 * (stages - stage) - 1, {{forward, out}});
    repeat(stage, {{forward, back}, {forward, out}});
    repeat(stages - stage, {{forward, back}, {backward, back}, {weights, back}});
    repeat(total - stages,
           {{forward, out}, {backward, out}, {weights, out}, {forward, back}, {backward, back}, {weights, back}});
    repeat(stage, {{backward, out}, {backward, back}});
    repeat(stages - stage, {{backward, out}, {weights, out}});
    repeat(stage, {{weights, back}, {weights, out}});
}

// Plays the stages' lists against a clock, and notes when each action starts and each P2P transfer can.
class Simulation {
public:
    explicit Simulation(const Pipeline& pipeline) : pipeline_(pipeline), free_at_(pipeline.stages) {}

    // False if what it needs has not been played yet.
    bool play(const Action& action) {
        const int stage = pipeline_.stage_of(action.chunk);
        const Action p2p{action.work == forward ? send_forward : send_backward, action.chunk, action.micro_batch};
        const int source = action.work == forward ? action.chunk - 1 : action.chunk + 1;
        int start = free_at_[stage];
        if (action.work != weights && exists(source)) {
            const auto needed = ends_.find({action.work, source, action.micro_batch});
            if (needed == ends_.end()) return false;
            start = std::max(start, needed->second);
        }
        const bool whole_backward = action.work == backward && pipeline_.schedule != Schedule::zero_bubble_v;
        const int end = start + (whole_backward ? 2 : 1);
        free_at_[stage] = ends_[{action.work, action.chunk, action.micro_batch}] = end;
        timeline_.emplace(std::pair(start, 1), action);
        if (action.work != weights && exists(p2p.destination()) && pipeline_.stage_of(p2p.destination()) != stage)
            timeline_.emplace(std::pair(end, 0), p2p);  // before whatever starts at that time
        return true;
    }

    std::vector<Action> in_order() const {
        std::vector<Action> actions;
        for (const auto& entry : timeline_) actions.push_back(entry.second);
        return actions;
    }

private:
    bool exists(int chunk) const { return chunk >= 0 && chunk < pipeline_.chunks(); }

    const Pipeline& pipeline_;
    std::vector<int> free_at_;
    std::map<std::tuple<Work, int, int>, int> ends_;
    std::multimap<std::pair<int, int>, Action> timeline_;
};

}  // namespace

std::vector<Action> order_step(const Pipeline& pipeline, int micro_batches, bool training) {
    std::vector<List> lists(pipeline.stages, List(micro_batches, training));
    for (int stage = 0; stage < pipeline.stages; stage++) {
        const auto pattern = pipeline.schedule == Schedule::zero_bubble_v ? zero_bubble_v : fill_and_alternate;
        pattern(lists[stage], pipeline, stage, micro_batches);
    }
    Simulation simulation(pipeline);
    for (bool moved = true; std::exchange(moved, false);) {
        for (List& list : lists) {
            for (; !list.actions.empty() && simulation.play(list.actions.front()); moved = true)
                list.actions.pop_front();
        }
    }
    for (const List& list : lists) EXPECT(list.actions.empty());
    return simulation.in_order();
}

// A tower on ranks of its own keeps one micro-batch ahead. So while the decoder is busy with micro-batch 1, the tower
// does the backward of 0 and the forward of 2, and the results of 2 are on their way before they are needed.
std::vector<Action> order_with_towers(const Layout& layout, int micro_batches, bool training) {
    const std::array feeders{Tower::embedding, Tower::vision};
    const std::array ahead{layout.works_ahead(feeders[0]), layout.works_ahead(feeders[1])};
    std::array<int, 2> fed{};
    std::vector<Action> actions;
    const auto feed = [&](int micro_batch, bool only_ahead) {
        for (size_t i = 0; i < feeders.size(); i++) {
            if (fed[i] != micro_batch || micro_batch == micro_batches || (only_ahead && !ahead[i])) continue;
            for (const Work work : {forward, send_forward}) actions.push_back({work, 0, micro_batch, feeders[i]});
            fed[i]++;
        }
    };
    for (const Action& action : order_step(layout.pipeline, micro_batches, training)) {
        const auto is_first = [&](Work work) { return action.chunk == 0 && action.work == work; };
        if (is_first(forward)) feed(action.micro_batch, false);
        actions.push_back(action);
        if (is_first(forward)) feed(action.micro_batch + 1, true);
        if (!is_first(backward)) continue;
        for (const Work work : {send_backward, backward}) {
            for (const Tower tower : feeders) actions.push_back({work, 0, action.micro_batch, tower});
        }
    }
    return actions;
}

}  // namespace titanite
