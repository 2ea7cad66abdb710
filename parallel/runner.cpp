#include "parallel/runner.h"

#include "kernels/elementwise.h"

namespace titanite {

Runner::Runner(Parameters& parameters, const std::vector<std::unique_ptr<Block>>& blocks,
               const std::vector<int>& chunks)
    : parameters_(parameters), mesh_(parameters.mesh()) {
    for (const auto& block : blocks) {
        Node node{block.get(), chunks[nodes_.size()]};
        for (int earlier = 0; earlier < std::ssize(nodes_); earlier++) {
            for (size_t input = 0; input < node.sources.size(); input++) {
                if (block->sources()[input] != nodes_[earlier].block) continue;
                node.sources[input] = earlier;
                nodes_[earlier].last_reader = static_cast<int>(nodes_.size());
            }
        }
        nodes_.push_back(node);
        for (ParamBuffer* buffer : block->buffers()) buffer->use_on(mesh_.layout().pipeline.stage_of(node.chunk));
    }
    parameters_.allocate();
}

std::vector<Runner::Task> Runner::my_tasks(int micro_batches, bool training) const {
    std::vector<Task> tasks;
    const int count = static_cast<int>(nodes_.size());
    for (const Action& action : order_step(mesh_.layout().pipeline, micro_batches, training)) {
        if (action.is_hop()) {
            if (is_here(action.chunk) || is_here(action.destination())) tasks.push_back({action});
            continue;
        }
        for (int i = 0; i < count && is_here(action.chunk); i++) {
            const int block = action.work == Work::forward ? i : count - 1 - i;
            if (nodes_[block].chunk == action.chunk) tasks.push_back({action, block});
        }
    }
    return tasks;
}

void Runner::run(int micro_batches, bool training, const Feed& feed) {
    const std::vector<Task> tasks = my_tasks(micro_batches, training);
    std::vector<const Task*> last_task(micro_batches);
    for (const Task& task : tasks) last_task[task.action.micro_batch] = &task;

    std::map<int, Flight> flights;
    for (auto task = tasks.begin(); task != tasks.end(); ++task) {
        const int micro_batch = task->action.micro_batch;
        Flight& flight = flights[micro_batch];
        if (!flight.batch) flight = {feed(micro_batch), std::vector<Progress>(nodes_.size())};
        for (Pending& received : std::exchange(flight.arriving, {})) received.wait();

        const Pass pass{mesh_.device(), parameters_.dtype(), training, mesh_.layout().recompute, *flight.batch};
        if (task->action.is_hop()) {
            hop(pass, task->action, flight);
        } else {
            const auto next = std::find_if(task + 1, tasks.end(), std::mem_fn(&Task::needs_weights));
            compute(pass, *task, flight, next != tasks.end() ? nodes_[next->block].block : nullptr);
        }
        if (&*task == last_task[micro_batch]) flights.erase(micro_batch);
    }
    finish_transfers();
    parameters_.finish_step();
}

// `next` is the next block that will need its weights, which travel while this one computes.
void Runner::compute(Pass pass, const Task& task, Flight& flight, const Block* next) {
    const Block& block = *nodes_[task.block].block;
    if (task.needs_weights()) {
        for (ParamBuffer* buffer : block.buffers()) buffer->start_gather();
        for (ParamBuffer* buffer : block.buffers()) buffer->finish_gather();
    }
    if (next != nullptr) {
        for (ParamBuffer* buffer : next->buffers()) buffer->start_gather();
    }

    Pass::Jobs& jobs = flight.blocks[task.block].weight_gradients;
    if (mesh_.layout().pipeline.schedule == Schedule::zero_bubble_v) pass.put_off = &jobs;
    if (task.action.work == Work::forward) forward(pass, task.block, flight);
    if (task.action.work == Work::backward) backward(pass, task.block, flight);
    if (task.action.work == Work::weights) {
        for (const auto& job : std::exchange(jobs, {})) job();
    }
    release(block, next);
}

void Runner::forward(const Pass& pass, int index, Flight& flight) {
    const Node& node = nodes_[index];
    Block::Inputs inputs;
    for (size_t input = 0; input < inputs.size(); input++) {
        if (node.sources[input] < 0) continue;
        Tensor& output = flight.blocks[node.sources[input]].output;
        inputs[input] = nodes_[node.sources[input]].last_reader == index ? std::exchange(output, {}) : output;
    }
    Progress& progress = flight.blocks[index];
    progress.output = node.block->forward(pass, progress.saved, inputs);
    if (!pass.training || pass.recompute == Recompute::full) progress.saved.reset();
    if (pass.training && pass.recompute == Recompute::full) progress.inputs = inputs;
}

void Runner::backward(const Pass& pass, int index, Flight& flight) {
    const Node& node = nodes_[index];
    Progress& progress = flight.blocks[index];
    if (pass.recompute == Recompute::full) {
        const int64_t flops = pass.device.take_product_flops();
        node.block->forward(pass, progress.saved, std::exchange(progress.inputs, {}));
        pass.device.take_product_flops(flops);  // MFU counts no work twice
    }
    const Block::Inputs dinputs = node.block->backward(pass, progress.saved, std::exchange(progress.doutput, {}));
    progress.saved.reset();
    for (size_t input = 0; input < dinputs.size(); input++) {
        if (node.sources[input] < 0) continue;
        Tensor& sum = flight.blocks[node.sources[input]].doutput;
        if (sum) {
            pass.run(Add{sum, sum, dinputs[input]});
        } else {
            sum = dinputs[input];
        }
    }
}

// Every output that is made before the cut and read after it crosses, or its gradient does. So DeepStack's features go
// along with the hidden states, from stage to stage, as far as their layer.
void Runner::hop(const Pass& pass, const Action& action, Flight& flight) {
    const int before_cut = std::min(action.chunk, action.destination());
    const bool sending = is_here(action.chunk);
    const int peer = mesh_.layout().pipeline.stage_of(sending ? action.destination() : action.chunk);
    for (size_t index = 0; index < nodes_.size(); index++) {
        const Node& node = nodes_[index];
        if (node.chunk > before_cut || node.last_reader < 0 || nodes_[node.last_reader].chunk <= before_cut) continue;
        Tensor& tensor = action.work == Work::pass_on ? flight.blocks[index].output : flight.blocks[index].doutput;
        if (sending) {
            sending_.push_back(mesh_.pipeline().send(peer, std::exchange(tensor, {})));
        } else {
            tensor = node.block->empty_output(pass);
            flight.arriving.push_back(mesh_.pipeline().receive(peer, tensor));
        }
    }
}

// This block's gradients travel while the next one computes, and no longer: whole gradients are large.
void Runner::release(const Block& block, const Block* next) {
    finish_transfers();
    for (ParamBuffer* buffer : block.buffers()) {
        if (buffer->kind().replicated || mesh_.layout().keep_weights) continue;
        if (next == nullptr || !next->uses(buffer)) buffer->drop_weights();
        buffer->start_reduce();
        reducing_.push_back(buffer);
    }
}

void Runner::finish_transfers() {
    for (ParamBuffer* buffer : std::exchange(reducing_, {})) buffer->finish_reduce();
    for (Pending& sent : std::exchange(sending_, {})) sent.wait();
}

}  // namespace titanite
