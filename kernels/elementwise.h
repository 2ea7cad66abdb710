// Clearing, copying and adding.
#pragma once

#include "kernels/op.h"

namespace titanite {

// out = 0
struct Zero {
    Tensor out;

    OpInfo describe() const {
        EXPECT(out.contiguous());
        return {"zero", reads(), writes(out), 0};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// out = x, converting between fp32 and bf16. Either may be some columns of a wider tensor.
struct Copy {
    Tensor out;
    Tensor x;

    OpInfo describe() const {
        EXPECT(out.has_shape(x.rows(), x.columns()));
        return {"copy", reads(x), writes(out), 0};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// out = a + b, where out may be a or b. Each may be some columns of a wider tensor.
struct Add {
    Tensor out;
    Tensor a;
    Tensor b;

    OpInfo describe() const {
        EXPECT(out.like(a) && out.like(b));
        return {"add", reads(a, b), writes(out), out.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// out = the sum of the n parts, added in order in fp32 and rounded once
struct SumParts {
    Tensor out;    // (R, C)
    Tensor parts;  // (n R, C)

    OpInfo describe() const {
        EXPECT(out.dtype() == parts.dtype() && out.contiguous() && parts.contiguous());
        EXPECT(parts.has_shape(part_count() * out.rows(), out.columns()));
        return {"sum_parts", reads(parts), writes(out), parts.size()};
    }
    int64_t part_count() const { return out.rows() > 0 ? parts.rows() / out.rows() : 0; }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// out += the sum of the rows of x
// This is a bias's backward: y[t] = ... + bias has slope 1 in the bias for every t, so dbias = the sum over t of dy[t].
struct AddRowSum {
    Tensor out;  // (C) fp32
    Tensor x;    // (T, C)

    OpInfo describe() const {
        EXPECT(out.size() == x.columns());
        return OpInfo{"add_row_sum", reads(out, x), writes(out), x.size()}.in_launches(2);
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
