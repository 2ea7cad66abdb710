#include "parallel/runner.h"

#include <ranges>
#include <set>

#include "kernels/elementwise.h"

namespace titanite {

Runner::Runner(Parameters& parameters, const std::vector<PlacedBlock>& blocks)
    : parameters_(parameters), mesh_(parameters.mesh()), interleaving_(mesh_.device()) {
    for (const auto& [block, tower, chunk] : blocks) {
        Node node{block.get(), tower, chunk};
        node.has_backward = block->has_backward();
        for (int earlier = 0; earlier < std::ssize(nodes_); earlier++) {
            for (size_t input = 0; input < node.sources.size(); input++) {
                if (block->sources()[input] != nodes_[earlier].block) continue;
                node.sources[input] = earlier;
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
bool Runner::crosses(const Node& node, const Action& p2p) const {
    if (node.last_reader < 0) return false;
    const Node& reader = nodes_[node.last_reader];
    if (p2p.tower != Tower::decoder) return node.tower == p2p.tower && reader.tower != p2p.tower;
    const int before_cut = std::min(p2p.chunk, p2p.destination());
    return node.chunk <= before_cut && reader.chunk > before_cut;
}

std::vector<Runner::Task> Runner::my_tasks(std::span<const Outline> micro_batches, bool training) const {
    std::vector<Task> tasks;
    const int count = static_cast<int>(nodes_.size());
    for (const Action& action : order_with_towers(mesh_.layout(), static_cast<int>(micro_batches.size()), training)) {
        const int other_end = action.tower == Tower::decoder ? action.destination() : 0;
        if (!is_here(action.tower, action.chunk) && !(action.is_p2p() && is_here(Tower::decoder, other_end))) continue;
        for (int i = 0; i < count; i++) {
            const int block = action.work == Work::forward || action.is_p2p() ? i : count - 1 - i;
            const Node& node = nodes_[block];
            if (node.tower == Tower::vision && !micro_batches[action.micro_batch].has_images) continue;
            if (!node.has_backward && action.work != Work::forward && action.work != Work::send_forward) continue;
            const bool reads = action.work == Work::forward || (action.work == Work::backward && node.sources[0] >= 0);
            if (action.is_p2p() ? crosses(node, action) : node.tower == action.tower && node.chunk == action.chunk)
                tasks.push_back({action, block, reads && !node.block->buffers().empty()});
        }
    }
    link(tasks);
    return tasks;
}

// All the ranks that gather the same weights must start at the same point, whatever else each one does. So a task looks
// ahead only among those of its own list of ranks.
void Runner::link(std::vector<Task>& tasks) const {
    std::map<Tower, Task*> next;
    std::set<const ParamBuffer*> seen;
    for (Task& task : std::views::reverse(tasks)) {
        Task*& of_its_ranks = next[mesh_.layout().placement_of(task.action.tower)];
        task.next = of_its_ranks;
        if (task.needs_weights) of_its_ranks = &task;
        if (task.action.work != Work::backward && task.action.work != Work::weights) continue;
        for (ParamBuffer* buffer : nodes_[task.block].block->buffers()) {
            if (seen.insert(buffer).second) task.completed.push_back(buffer);
        }
    }
}

Label Runner::label_of(const Task& task) const {
    const Work work = task.action.work;
    const bool onward = work == Work::forward || work == Work::send_forward;
    return {nodes_[task.block].block->name(),
            onward                  ? "forward"
            : work == Work::weights ? "weights"
                                    : "backward",
            task.action.micro_batch};
}

void Runner::run(std::span<const Outline> micro_batches, bool training, const Feed& feed) {
    if (training && micro_batches.size() > 1) parameters_.hold_gradients();
    std::vector<Task> tasks = my_tasks(micro_batches, training);
    std::vector<const Task*> last_task(micro_batches.size());
    for (const Task& task : tasks) last_task[task.action.micro_batch] = &task;

    std::map<int, std::vector<Flight>> flights;
    for (auto first = tasks.begin(); first != tasks.end();) {
        const Action action = first->action;
        const std::span of_action(
            first, std::find_if(first, tasks.end(), [&](const Task& task) { return task.action != action; }));
        const int halves = micro_batches[action.micro_batch].halves;
        std::vector<Flight>& flight = flights[action.micro_batch];
        for (int half = static_cast<int>(flight.size()); half < halves; half++) {
            const Labelled uploading(mesh_.device(), {"inputs", label_of(*first).pass, action.micro_batch});
            flight.push_back({feed(action.micro_batch, half), std::vector<Progress>(nodes_.size())});
        }

        const auto walk = [&](int half) {
            for (Task& task : of_action) {
                const Labelled labelled(mesh_.device(), label_of(task));
                const bool has_backward = training && nodes_[task.block].has_backward;
                const Pass pass{mesh_.device(),           parameters_.dtype(), has_backward,
                                mesh_.layout().recompute, *flight[half].batch, interleaving_};
                action.is_p2p() ? send_recv(pass, task, flight[half].blocks[task.block])
                                : compute(pass, task, flight[half], halves);
                interleaving_.keep_in_step();
            }
        };
        // model/layers/tensor_parallel.h explains the head start.
        const Group& tp = action.tower == Tower::vision ? mesh_.vision_tp() : mesh_.tp();
        interleaving_.run(halves, tp.size() > 1, walk);

        if (&of_action.back() == last_task[action.micro_batch]) flights.erase(action.micro_batch);
        first += std::ssize(of_action);
    }
    finish_transfers();
    completed_.clear();
    parameters_.finish_step(training);
}

void Runner::compute(Pass pass, Task& task, Flight& flight, int halves) {
    const Layout& layout = mesh_.layout();
    const Action& action = task.action;
    Progress& progress = flight.blocks[task.block];
    if (task.needs_weights) {
        fetch(&task);
        for (ParamBuffer* buffer : nodes_[task.block].block->buffers()) buffer->finish_gather();
    }
    // A layer's forward opens with attention. With no other half to hide them, its all-to-alls must not queue behind
    // the next block's weights.
    pass.prefetch = [&] { fetch(task.next); };
    const bool runs_forward = action.work == Work::forward || progress.inputs;
    if (layout.cp == 1 || halves > 1 || action.tower != Tower::decoder || !runs_forward) pass.prefetch();

    if (layout.pipeline.schedule == Schedule::zero_bubble_v && action.tower == Tower::decoder)
        pass.put_off = &progress.weight_gradients;
    if (pass.training) pass.kept = &progress.kept;
    if (action.work == Work::forward) forward(pass, task.block, flight);
    if (action.work == Work::backward) backward(pass, task.block, flight);
    if (action.work == Work::weights) {
        for (const auto& job : std::exchange(progress.weight_gradients, {})) job();
    }
    pass.prefetch();
    if (++task.halves_done == halves) release(task);
}

// Starts to gather a task's weights, unless that has been done. Offloaded ones must reach the device before that, and
// so set out a task earlier.
void Runner::fetch(Task* task) {
    if (task == nullptr || std::exchange(task->is_fetched, true)) return;
    const Labelled labelled(mesh_.device(), label_of(*task));
    const bool adds_gradients =
        task->action.work == Work::backward && mesh_.layout().pipeline.schedule != Schedule::zero_bubble_v;
    for (ParamBuffer* buffer : nodes_[task->block].block->buffers()) {
        users_[buffer]++;
        buffer->start_gather();
        if (adds_gradients) buffer->prefetch_gradient();
    }
    if (task->next == nullptr) return;
    const Labelled ahead(mesh_.device(), label_of(*task->next));
    for (ParamBuffer* buffer : nodes_[task->next->block].block->buffers()) buffer->prefetch_weights();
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
    if (pass.training && !progress.inputs) return;
    progress.saved.reset();
    progress.kept.clear();
}

void Runner::backward(const Pass& pass, int index, Flight& flight) {
    const Node& node = nodes_[index];
    Progress& progress = flight.blocks[index];
    if (progress.inputs) {
        const Labelled labelled(pass.device, {node.block->name(), Label::recompute, pass.device.label.micro_batch});
        node.block->forward(pass, progress.saved, *std::exchange(progress.inputs, {}));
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
void Runner::send_recv(const Pass& pass, const Task& task, Progress& progress) {
    const Action& action = task.action;
    const bool onward = action.work == Work::send_forward;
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

// This block's gradients travel while the next one computes, and no longer: whole gradients are large. Those that are
// complete are then summed over their replicas, under the rest of the backward pass.
void Runner::release(const Task& task) {
    finish_transfers();
    std::vector<ParamBuffer*>& completed = completed_[mesh_.layout().placement_of(task.action.tower)];
    for (ParamBuffer* buffer : std::exchange(completed, task.completed)) buffer->start_replica_sum();

    for (ParamBuffer* buffer : nodes_[task.block].block->buffers()) {
        const bool is_kept = buffer->kind().replicated || mesh_.layout().keep_weights;
        if (task.is_fetched && --users_[buffer] == 0 && !is_kept) buffer->drop_weights();
        if (is_kept && std::count(completed.begin(), completed.end(), buffer) == 0) continue;
        buffer->start_reduce();
        reducing_.push_back(buffer);
    }
}

void Runner::finish_transfers() {
    for (ParamBuffer* buffer : std::exchange(storing_, reducing_)) buffer->finish_store();
    for (ParamBuffer* buffer : std::exchange(reducing_, {})) buffer->finish_reduce();
    for (Pending& sent : std::exchange(sending_, {})) sent.wait();
}

}  // namespace titanite
