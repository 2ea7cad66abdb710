#include "parallel/runner.h"

#include "kernels/elementwise.h"

namespace titanite {

Runner::Runner(Parameters& parameters, const std::vector<PlacedBlock>& blocks)
    : parameters_(parameters), mesh_(parameters.mesh()) {
    for (const auto& [block, tower, chunk] : blocks) {
        Node node{block.get(), tower, chunk};
        for (const ParamBuffer* buffer : block->buffers()) node.has_backward |= buffer->kind().learns();
        for (int earlier = 0; earlier < std::ssize(nodes_); earlier++) {
            for (size_t input = 0; input < node.sources.size(); input++) {
                if (block->sources()[input] != nodes_[earlier].block) continue;
                node.sources[input] = earlier;
                node.has_backward |= nodes_[earlier].has_backward;
                nodes_[earlier].last_reader = static_cast<int>(nodes_.size());
            }
        }
        nodes_.push_back(node);
        if (!is_here(tower, chunk)) continue;
        for (ParamBuffer* buffer : block->buffers()) buffer->use_here();
    }
    parameters_.allocate();
}

bool Runner::is_here(Tower tower, int chunk) const {
    return tower == Tower::decoder ? mesh_.layout().pipeline.stage_of(chunk) == mesh_.stage() : mesh_.has(tower);
}

// Every output that is made before a cut and read after it crosses, or its gradient does. So DeepStack's features go
// to the first stage, and then along with the hidden states as far as their layer.
bool Runner::crosses(const Node& node, const Action& hop) const {
    if (node.last_reader < 0) return false;
    const Node& reader = nodes_[node.last_reader];
    if (hop.tower != Tower::decoder) return node.tower == hop.tower && reader.tower != hop.tower;
    const int before_cut = std::min(hop.chunk, hop.destination());
    return node.chunk <= before_cut && reader.chunk > before_cut;
}

std::vector<Runner::Task> Runner::my_tasks(int micro_batches, bool training) const {
    std::vector<Task> tasks;
    const int count = static_cast<int>(nodes_.size());
    for (const Action& action : order_with_towers(mesh_.layout(), micro_batches, training)) {
        const int other_end = action.tower == Tower::decoder ? action.destination() : 0;
        if (!is_here(action.tower, action.chunk) && !(action.is_hop() && is_here(Tower::decoder, other_end))) continue;
        for (int i = 0; i < count; i++) {
            const int block = action.work == Work::forward || action.is_hop() ? i : count - 1 - i;
            const Node& node = nodes_[block];
            if (!node.has_backward && action.work != Work::forward && action.work != Work::pass_on) continue;
            const bool reads = action.work == Work::forward || (action.work == Work::backward && node.sources[0] >= 0);
            if (action.is_hop() ? crosses(node, action) : node.tower == action.tower && node.chunk == action.chunk)
                tasks.push_back({action, block, reads && !node.block->buffers().empty()});
        }
    }
    return tasks;
}

Label Runner::label_of(const Task& task) const {
    const Work work = task.action.work;
    const bool onward = work == Work::forward || work == Work::pass_on;
    return {nodes_[task.block].block->name(),
            onward                  ? "forward"
            : work == Work::weights ? "weights"
                                    : "backward",
            task.action.micro_batch};
}

void Runner::run(int micro_batches, bool training, const Feed& feed) {
    const std::vector<Task> tasks = my_tasks(micro_batches, training);
    std::vector<const Task*> last_task(micro_batches);
    for (const Task& task : tasks) last_task[task.action.micro_batch] = &task;

    const Layout& layout = mesh_.layout();
    std::map<int, Flight> flights;
    for (auto task = tasks.begin(); task != tasks.end(); ++task) {
        const int micro_batch = task->action.micro_batch;
        Flight& flight = flights[micro_batch];
        const Labelled labelled(mesh_.device(), label_of(*task));
        if (!flight.batch) {
            const Labelled uploading(mesh_.device(), "inputs");
            flight = {feed(micro_batch), std::vector<Progress>(nodes_.size())};
        }

        const bool has_backward = training && nodes_[task->block].has_backward;
        const Pass pass{mesh_.device(), parameters_.dtype(), has_backward, layout.recompute, *flight.batch};
        if (task->action.is_hop()) {
            hop(pass, *task, flight.blocks[task->block]);
        } else {
            // All the ranks that gather the next weights must start at the same point, whatever else each one does.
            const auto next = std::find_if(task + 1, tasks.end(), [&](const Task& later) {
                return later.needs_weights && layout.home_of(later.action.tower) == layout.home_of(task->action.tower);
            });
            compute(pass, *task, flight, next != tasks.end() ? &*next : nullptr);
        }
        if (&*task == last_task[micro_batch]) flights.erase(micro_batch);
    }
    finish_transfers();
    parameters_.finish_step(training);
}

// `next_task` is the next that will need its weights, which travel while this one computes.
void Runner::compute(Pass pass, const Task& task, Flight& flight, const Task* next_task) {
    const Block& block = *nodes_[task.block].block;
    const Block* next = next_task != nullptr ? nodes_[next_task->block].block : nullptr;
    if (task.needs_weights) {
        for (ParamBuffer* buffer : block.buffers()) buffer->start_gather();
        for (ParamBuffer* buffer : block.buffers()) buffer->finish_gather();
    }
    if (next != nullptr) {
        const Labelled labelled(pass.device, label_of(*next_task));
        for (ParamBuffer* buffer : next->buffers()) buffer->start_gather();
    }

    Pass::Jobs& jobs = flight.blocks[task.block].weight_gradients;
    if (mesh_.layout().pipeline.schedule == Schedule::zero_bubble_v && task.action.tower == Tower::decoder)
        pass.put_off = &jobs;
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
        flight.blocks[node.sources[input]].arriving.wait();
        Tensor& output = flight.blocks[node.sources[input]].output;
        inputs[input] = nodes_[node.sources[input]].last_reader == index ? std::exchange(output, {}) : output;
    }
    Progress& progress = flight.blocks[index];
    progress.output = node.block->forward(pass, progress.saved, inputs);
    const bool can_repeat = node.sources[0] >= 0;  // otherwise the backward has no weights
    if (pass.training && pass.recompute == Recompute::full && progress.saved.has_value() && can_repeat)
        progress.inputs = inputs;
    if (!pass.training || progress.inputs) progress.saved.reset();
}

void Runner::backward(const Pass& pass, int index, Flight& flight) {
    const Node& node = nodes_[index];
    Progress& progress = flight.blocks[index];
    if (progress.inputs) {
        const Labelled labelled(pass.device, {node.block->name(), "recompute", pass.device.label.micro_batch});
        const int64_t flops = pass.device.take_product_flops();
        node.block->forward(pass, progress.saved, *std::exchange(progress.inputs, {}));
        pass.device.take_product_flops(flops);  // MFU counts no work twice
    }
    progress.arriving.wait();
    const Block::Inputs dinputs = node.block->backward(pass, progress.saved, std::exchange(progress.doutput, {}));
    progress.saved.reset();
    for (size_t input = 0; input < dinputs.size(); input++) {
        if (node.sources[input] < 0 || !nodes_[node.sources[input]].has_backward) continue;
        flight.blocks[node.sources[input]].arriving.wait();
        Tensor& sum = flight.blocks[node.sources[input]].doutput;
        if (sum) {
            pass.run(Add{sum, sum, dinputs[input]});
        } else {
            sum = dinputs[input];
        }
    }
}

// Nothing waits here: what arrives is waited for where it is used.
void Runner::hop(const Pass& pass, const Task& task, Progress& progress) {
    const Action& action = task.action;
    const bool onward = action.work == Work::pass_on;
    const auto [rows, columns, route] = nodes_[task.block].block->crossing(pass.batch);
    Tensor& tensor = onward ? progress.output : progress.doutput;
    progress.arriving.wait();

    if (action.tower != Tower::decoder) {  // a rank may be at either end, or both
        if (!tensor) tensor = pass.empty(0, columns);
        Pending pending = onward ? route->start_forward(tensor) : route->start_backward(tensor);
        if (is_here(onward ? Tower::decoder : action.tower, 0)) {
            progress.arriving = std::move(pending);
        } else {
            sending_.push_back(std::move(pending));
            tensor = {};
        }
        return;
    }
    const Pipeline& pipeline = mesh_.layout().pipeline;
    if (is_here(Tower::decoder, action.chunk)) {
        sending_.push_back(mesh_.pipeline().send(pipeline.stage_of(action.destination()), std::exchange(tensor, {})));
    } else {
        tensor = pass.empty(rows, columns);
        progress.arriving = mesh_.pipeline().receive(pipeline.stage_of(action.chunk), tensor);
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
