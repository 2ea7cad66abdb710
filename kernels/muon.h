// What Muon does besides matmuls. parallel/optim/muon.cpp and newton_schulz.cpp put these together.
#pragma once

#include "kernels/op.h"

namespace titanite {

// g = clip * gradient        momentum += rest * (g - momentum)        out = momentum + rest * (g - momentum)
// The last is Nesterov's look ahead. If clip is NaN, the momentum stays and out is 0.
struct MuonMomentum {
    Tensor out;       // (N)
    Tensor momentum;  // (N) fp32, as is the next
    Tensor gradient;
    Tensor clip;  // (1) fp32, from ClipFactor
    float rest;   // 1 - the momentum's coefficient

    OpInfo describe() const {
        EXPECT(out.size() == momentum.size() && gradient.like(momentum) && clip.size() == 1);
        return {"muon_momentum", reads(momentum, gradient, clip), writes(out, momentum), 7 * out.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// out = x / max(the length of its row, least_length)
// A row is a whole matrix, and no singular value exceeds that length, the Frobenius norm.
struct MuonNormalize {
    static constexpr float least_length = 1e-7F;

    Tensor out;  // (matrices, elements)
    Tensor x;

    OpInfo describe() const {
        EXPECT(out.like(x));
        return OpInfo{"muon_normalize", reads(x), writes(out), 3 * x.size()}.in_launches(2);
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// out = a I + b x + c out, for square matrices one below the other. out comes in as x².
struct MuonPolynomial {
    struct Coefficients {
        float a, b, c;
    };

    Tensor out;  // (matrices side, side)
    Tensor x;
    Coefficients coefficients;

    OpInfo describe() const {
        EXPECT(out.like(x));
        return {"muon_polynomial", reads(out, x), writes(out), 3 * x.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// master = decay * master - step_size * direction
// The same pass rounds the new weights to bf16. If clip is NaN, nothing is changed.
struct MuonStep {
    Tensor master;     // (N) fp32
    Tensor rounded;    // optional (N) bf16
    Tensor direction;  // (N)
    Tensor clip;       // (1) fp32
    float step_size;
    float decay;

    OpInfo describe() const {
        EXPECT(direction.size() == master.size() && clip.size() == 1 && (!rounded || rounded.size() == master.size()));
        return {"muon_step", reads(master, direction, clip), writes(master, rounded), 3 * master.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
