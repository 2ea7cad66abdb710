// Context parallelism, in the manner of DeepSpeed's Ulysses: round attention, ranks trade tokens for heads.
//
//     (T / cp, all its heads)  --- to_heads --->  (T, its heads / cp)  --- add_to_tokens --->  (T / cp, all its heads)
//
// Elsewhere a rank has some tokens of all its heads. Attention needs every token, so each rank takes all the tokens of
// a few heads instead. Each trade is an all-to-all, which only moves numbers, so its backward moves their gradients
// back: the two are each other's backward. A key head that several ranks need goes to each of them, and the backward
// of copying is a sum. That is why the second adds.
#pragma once

#include <span>

#include "parallel/block.h"
#include "parallel/split.h"

namespace titanite {

class HeadExchange {
public:
    explicit HeadExchange(int members) : columns_(members) {}

    // A member's next columns are these, of the tensor with that number. All must get equally many.
    void give(int member, int tensor, Extent columns);

    // This rank's rows of the tensors, to all the rows of its own columns.
    Tensor to_heads(const Pass& pass, const Split& cp, std::span<const Tensor> tensors) const;
    // The reverse, which adds to the tensors.
    void add_to_tokens(const Pass& pass, const Split& cp, const Tensor& x, std::span<const Tensor> tensors) const;

private:
    struct Columns {
        int tensor;
        Extent extent;
    };

    // `packed` has a block of rows for each member. Calls visit(some columns of it, the same of their tensor).
    template <class Visit>
    void for_each_match(const Tensor& packed, std::span<const Tensor> tensors, const Visit& visit) const;

    std::vector<std::vector<Columns>> columns_;
    int64_t width_ = 0;
};

}  // namespace titanite
