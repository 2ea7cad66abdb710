// Pipeline schedules, as data.
//
// A schedule says in what order each stage takes its work. Lists that are each right for one stage can still deadlock
// on sends, so they are merged into one list for the whole pipeline, in which a point-to-point (P2P) transfer between
// stages is a single action that both ends take. A stage does its own part of that list, in order, and so every wait is
// for something earlier.
#pragma once

#include "parallel/layout.h"

namespace titanite {

enum class Work {
    forward,
    backward,
    weights,        // the weights' gradients, where a schedule puts them off to fill its bubbles
    send_forward,   // a chunk's results go to the next one's stage
    send_backward,  // a chunk's gradients go to the stage of the one before
};

struct Action {
    Work work;
    int chunk;
    int micro_batch;
    Tower tower = Tower::decoder;  // another counts as chunk 0, and sends to and receives from the decoder's chunk 0

    bool operator==(const Action&) const = default;
    bool is_p2p() const { return work == Work::send_forward || work == Work::send_backward; }
    int destination() const { return work == Work::send_forward ? chunk + 1 : chunk - 1; }  // a P2P transfer's chunk
};

std::vector<Action> order_step(const Pipeline& pipeline, int micro_batches, bool training);

// The same, with the work of the towers that feed the decoder.
std::vector<Action> order_with_towers(const Layout& layout, int micro_batches, bool training);

}  // namespace titanite
