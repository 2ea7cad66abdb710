#include "parallel/optim/newton_schulz.h"

#include "kernels/elementwise.h"
#include "kernels/matmul.h"
#include "kernels/muon.h"

namespace titanite {
namespace {

constexpr int newton_schulz_iterations = 5;
constexpr MuonPolynomial::Coefficients quintic{3.4445F, -4.775F, 2.0315F};

// Matmuls of `count` pairs of matrices, of which the left ones have `rows` rows each.
class BatchedMatmul {
public:
    BatchedMatmul(Device& device, int64_t count, int64_t rows) : device_(device) {
        if (count == 1) return;
        std::vector<int32_t> offsets(count + 1);
        for (int64_t i = 0; i <= count; i++) offsets[i] = static_cast<int32_t>(i * rows);
        offsets_ = device.upload(offsets, count + 1);
    }

    void operator()(const Tensor& out, const Tensor& a, const Tensor& b, MatmulForm form) const {
        offsets_ ? device_.run(GroupedMatmul{out, a, b, form, offsets_}) : device_.run(Matmul{out, a, b, form});
    }

private:
    Device& device_;
    Tensor offsets_;
};

}  // namespace

// A tall matrix takes the same polynomial of xᵀ x from the right, which is the smaller square.
void orthogonalize(Device& device, const Tensor& x, int64_t count) {
    const DType dtype = x.dtype();
    const int64_t rows = x.rows() / count, columns = x.columns(), side = std::min(rows, columns);
    const bool is_tall = rows > columns;
    const BatchedMatmul of_x(device, count, rows);
    const BatchedMatmul of_squares = is_tall ? BatchedMatmul(device, count, side) : of_x;
    const Tensor gram = device.workspace(dtype, count * side, side);
    const Tensor factor = device.workspace(dtype, count * side, side);
    const Tensor sums = is_tall && dtype != DType::fp32 ? device.workspace(DType::fp32, count * side, side) : Tensor();

    Tensor now = device.workspace(dtype, x.rows(), columns), next = x;
    static_assert(newton_schulz_iterations % 2 == 1, "the last iteration must write to x");
    device.run(MuonNormalize{now.reshape(count, rows * columns), x.reshape(count, rows * columns)});
    for (int i = 0; i < newton_schulz_iterations; i++) {
        of_x(sums ? sums : gram, now, now, is_tall ? MatmulForm::at_b : MatmulForm::a_bt);
        if (sums) device.run(Copy{gram, sums});
        of_squares(factor, gram, gram, MatmulForm::a_b);
        device.run(MuonPolynomial{factor, gram, quintic});
        is_tall ? of_x(next, now, factor, MatmulForm::a_b) : of_x(next, factor, now, MatmulForm::a_b);
        std::swap(now, next);
    }
}

}  // namespace titanite
