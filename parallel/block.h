// The unit that the runner schedules: the embedding, a ViT block, a merger, a decoder layer or the head.
//
// There is no autograd. A block is like a torch.autograd.Function, with `saved` for its ctx: backward is given dy, the
// gradient of the loss with respect to the output, returns those of the inputs, and adds to those of the parameters.
//
// A block says which blocks feed it and which parameters it uses. It knows nothing of FSDP or pipelines: when it is
// called its weights are there, and in the backward pass so is a place for their gradients. The exception is the
// backward of a block without sources: it has no input's gradient to make, so it gets no weights.
#pragma once

#include <algorithm>
#include <any>
#include <array>
#include <functional>
#include <map>

#include "parallel/interleaving.h"
#include "parallel/param.h"
#include "parallel/route.h"

namespace titanite {

struct MicroBatch;  // the model defines it; the runner only hands it on

// One trip of a micro-batch, or of half of one, through the blocks.
struct Pass {
    using Jobs = std::vector<std::function<void()>>;
    using Kept = std::map<const Param*, Tensor>;

    Device& device;
    DType dtype;    // of activations
    bool training;  // a backward pass will follow
    Recompute recompute;
    const MicroBatch& batch;
    Interleaving& interleaving;
    Jobs* put_off = nullptr;  // a zero-bubble schedule collects the deferred wgrads here

    // Small tensors that go from forward to backward beside `saved`, by the parameter that made them.
    Kept* kept = nullptr;
    bool skips_dx = false;  // nothing below learns, so a backward may return no gradient for its input

    // Starts the gathering of the next block's weights, if the runner has held that back for this block's all-to-alls.
    std::function<void()> prefetch = [] {};

    // Waits for a collective's result. Meanwhile the micro-batch's other half computes, if it has one.
    Tensor await(Arriving arriving) const {
        if (arriving.travels) interleaving.yield();
        return arriving.wait();
    }

    // For a matmul that only a weight's gradient needs. Some schedules run it later, so its tensors must not change.
    void now_or_later(std::function<void()> job) const {
        if (put_off != nullptr) return put_off->push_back(std::move(job));
        job();
    }

    // For an activation that is cheap to make again: itself, or under selective recomputation nothing.
    Tensor unless_recomputed(const Tensor& x) const { return recompute == Recompute::selective ? Tensor() : x; }

    Tensor empty(int64_t rows, int64_t columns) const { return device.empty(dtype, rows, columns); }

    template <class Op>
    void run(const Op& op) const {
        device.run(op);
    }
};

class Block {
public:
    // The main input, and for some decoder layers image features. Either may be absent.
    using Inputs = std::array<Tensor, 2>;
    using Sources = std::array<const Block*, 2>;

    Block(std::string name, Sources sources) : name_(std::move(name)), sources_(sources) {
        for (const Block* source : sources) follows_learning_ |= source != nullptr && source->has_backward();
    }
    virtual ~Block() = default;

    // Neither may change a tensor that it is given. What forward puts in `saved`, backward gets back.
    virtual Tensor forward(const Pass& pass, std::any& saved, const Inputs& inputs) const = 0;
    virtual Inputs backward(const Pass& pass, const std::any& saved, Tensor dy) const = 0;

    // For a block whose output can cross to other ranks: its shape, which the receiver must know beforehand.
    struct Crossing {
        int64_t rows;  // on a rank of the decoder
        int64_t columns;
        const Route* route = nullptr;  // from another tower to the decoder's first stage
    };
    virtual Crossing crossing(const MicroBatch& /*batch*/) const {
        throw RunError("the output of {} cannot go to other ranks", name_);
    }

    const std::string& name() const { return name_; }
    const Sources& sources() const { return sources_; }
    const std::vector<ParamBuffer*>& buffers() const { return buffers_; }
    bool follows_learning() const { return follows_learning_; }  // something before it learns
    bool has_backward() const {
        return follows_learning_ || std::ranges::any_of(buffers_, [](auto* buffer) { return buffer->kind().learns(); });
    }
    bool uses(const ParamBuffer* buffer) const {
        return std::find(buffers_.begin(), buffers_.end(), buffer) != buffers_.end();
    }

    // Declares that this block computes with `param`, which may belong to another block.
    const Param& use(const Param& param) {
        if (!uses(param.buffer)) buffers_.push_back(param.buffer);
        return param;
    }

private:
    std::string name_;
    Sources sources_;
    bool follows_learning_ = false;
    std::vector<ParamBuffer*> buffers_;
};

}  // namespace titanite
