// Tensors for kernel tests: making them, reading them, and comparing a backward kernel with finite differences.
#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/random.h"
#include "kernels/device.h"
#include "kernels/elementwise.h"

namespace titanite::test {

class KernelTest {
public:
    Tensor from(const std::vector<float>& values, int64_t rows, int64_t columns = 1, DType dtype = DType::fp32) {
        Tensor tensor = device->empty(dtype, rows, columns);
        run(Copy{tensor, device->upload(values, rows, columns)});
        return tensor;
    }

    Tensor indices(const std::vector<int32_t>& values, int64_t columns = 1) {
        return device->upload(values, std::ssize(values) / columns, columns);
    }

    Tensor random(int64_t rows, int64_t columns = 1, DType dtype = DType::fp32) {
        std::vector<float> values(rows * columns);
        for (float& value : values) value = random_.normal(draws_++);
        return from(values, rows, columns, dtype);
    }

    // Full of NaN, so that a kernel that reads it, or leaves some of it unwritten, fails.
    Tensor output(int64_t rows, int64_t columns = 1, DType dtype = DType::fp32) {
        return from(std::vector<float>(rows * columns, NAN), rows, columns, dtype);
    }
    Tensor zeros(int64_t rows, int64_t columns = 1) { return device->zeros(DType::fp32, rows, columns); }
    Tensor clone(const Tensor& tensor) { return from(values(tensor), tensor.rows(), tensor.columns(), tensor.dtype()); }

    std::vector<float> values(const Tensor& tensor) {
        const Tensor wide = device->empty(DType::fp32, tensor.rows(), tensor.columns());
        run(Copy{wide, tensor});
        return device->download<float>(wide);
    }

    template <class Op>
    void run(const Op& op) {
        device->run(op);
    }

    // No element may be off by more than tolerance * (|its expected value| + the root mean square of them all).
    template <class Number = double>
    void check_close(const Tensor& tensor, const std::vector<Number>& expected, double tolerance) {
        const std::vector<float> actual = values(tensor);
        REQUIRE(actual.size() == expected.size());
        double squares = 0;
        for (const double value : expected) squares += value * value;
        const double typical = std::sqrt(squares / static_cast<double>(expected.size()));
        for (size_t i = 0; i < actual.size(); i++) {
            if (std::abs(actual[i] - expected[i]) <= tolerance * (std::abs(expected[i]) + typical)) continue;
            FAIL("element ", i, " is ", actual[i], ", expected ", expected[i]);
        }
    }

    // `gradient` should be that of dot(dy, forward()) with respect to x. Nudges each element of x both ways.
    void check_gradient(const Tensor& gradient, const Tensor& x, const Tensor& dy,
                        const std::function<Tensor()>& forward) {
        constexpr float nudge = 1.0F / 128;
        const std::vector<float> weights = values(dy);
        const auto objective = [&](float& element, float value) {
            const float before = std::exchange(element, value);
            const std::vector<float> y = values(forward());
            element = before;
            double sum = 0;
            for (size_t i = 0; i < y.size(); i++) sum += static_cast<double>(weights[i]) * y[i];
            return sum;
        };
        std::vector<double> slopes;
        for (int64_t i = 0; i < x.size(); i++) {
            float& element = x.row<float>(i / x.columns())[i % x.columns()];
            slopes.push_back((objective(element, element + nudge) - objective(element, element - nudge)) / (2 * nudge));
        }
        REQUIRE(std::any_of(slopes.begin(), slopes.end(), [](double slope) { return std::abs(slope) > 0.01; }));
        check_close(gradient, slopes, 1e-3);
    }

    const std::unique_ptr<Device> device = Device::cpu(256 << 20, 2);

private:
    Random random_{1, "kernel tests"};
    uint64_t draws_ = 0;
};

// What rounding the result alone may cost.
inline double tolerance_of(DType dtype) { return dtype == DType::bf16 ? 4e-3 : 1e-5; }

}  // namespace titanite::test
