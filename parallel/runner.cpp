#include "parallel/runner.h"

#include "kernels/elementwise.h"

namespace titanite {

std::vector<Action> schedule_in_turn(int blocks, int micro_batches, bool training) {
    std::vector<Action> actions;
    for (int micro_batch = 0; micro_batch < micro_batches; micro_batch++) {
        for (int block = 0; block < blocks; block++) actions.push_back({false, block, micro_batch});
        for (int block = blocks - 1; block >= 0 && training; block--) actions.push_back({true, block, micro_batch});
    }
    return actions;
}

Runner::Runner(Parameters& parameters, const std::vector<std::unique_ptr<Block>>& blocks) : parameters_(parameters) {
    for (const auto& block : blocks) {
        Node node{block.get()};
        for (int earlier = 0; earlier < std::ssize(nodes_); earlier++) {
            for (size_t input = 0; input < node.sources.size(); input++) {
                if (block->sources()[input] != nodes_[earlier].block) continue;
                node.sources[input] = earlier;
                nodes_[earlier].last_reader = static_cast<int>(nodes_.size());
            }
        }
        nodes_.push_back(node);
    }
}

void Runner::run(int micro_batches, bool training, const Feed& feed) {
    const std::vector<Action> actions = schedule_in_turn(static_cast<int>(nodes_.size()), micro_batches, training);
    std::shared_ptr<const MicroBatch> batch;
    for (size_t place = 0; place < actions.size(); place++) {
        const Action action = actions[place];
        const Block& block = *nodes_[action.block].block;
        const Block* next = place + 1 < actions.size() ? nodes_[actions[place + 1].block].block : nullptr;
        if (place == 0 || actions[place - 1].micro_batch != action.micro_batch) {
            batch.reset();
            batch = feed(action.micro_batch);
        }

        // The next block's weights travel while this one computes.
        for (ParamBuffer* buffer : block.buffers()) buffer->start_gather();
        for (ParamBuffer* buffer : block.buffers()) buffer->finish_gather();
        if (next != nullptr) {
            for (ParamBuffer* buffer : next->buffers()) buffer->start_gather();
        }

        const Pass pass{parameters_.group().device(), parameters_.dtype(), training, *batch};
        if (action.backward) {
            backward(pass, action.block);
        } else {
            forward(pass, action.block);
        }
        release(block, next);
    }
    for (ParamBuffer& buffer : parameters_.buffers()) start_reduction(buffer);  // the replicated ones are still open
    finish_reductions();
}

void Runner::forward(const Pass& pass, int index) {
    Node& node = nodes_[index];
    Block::Inputs inputs;
    for (size_t input = 0; input < inputs.size(); input++) {
        if (node.sources[input] < 0) continue;
        Node& source = nodes_[node.sources[input]];
        inputs[input] = source.last_reader == index ? std::exchange(source.output, {}) : source.output;
    }
    node.output = node.block->forward(pass, node.saved, inputs);
    if (!pass.training) node.saved.reset();
}

void Runner::backward(const Pass& pass, int index) {
    Node& node = nodes_[index];
    for (ParamBuffer* buffer : node.block->buffers()) buffer->open_gradients();
    const Block::Inputs dinputs = node.block->backward(pass, node.saved, std::exchange(node.doutput, {}));
    node.saved.reset();
    for (size_t input = 0; input < dinputs.size(); input++) {
        if (node.sources[input] < 0) continue;
        Tensor& sum = nodes_[node.sources[input]].doutput;
        if (sum) {
            pass.run(Add{sum, sum, dinputs[input]});
        } else {
            sum = dinputs[input];
        }
    }
}

// This block's gradients travel while the next one computes, and no longer: whole gradients are large.
void Runner::release(const Block& block, const Block* next) {
    finish_reductions();
    for (ParamBuffer* buffer : block.buffers()) {
        if (buffer->kind().replicated) continue;
        if (next == nullptr || !next->uses(buffer)) buffer->drop_weights();
        start_reduction(*buffer);
    }
}

void Runner::start_reduction(ParamBuffer& buffer) {
    buffer.start_reduce();
    reducing_.push_back(&buffer);
}

void Runner::finish_reductions() {
    for (ParamBuffer* buffer : reducing_) buffer->finish_reduce();
    reducing_.clear();
}

}  // namespace titanite
