#include "parallel/optim/rule.h"

#include "kernels/elementwise.h"

namespace titanite {

Tensor Update::rounded_weights(const ParamBuffer& buffer) {
    return buffer.kind().dtype == DType::bf16 ? buffer.own().weights : Tensor();
}

void Update::with_rounding(const ParamBuffer& buffer, const Tensor& master, const Tensor& rounded,
                           const std::function<void(const Tensor&)>& work) {
    Device& device = buffer.mesh().device();
    if (!device.host().holds(rounded_weights(buffer))) return work(rounded);
    work({});
    device.run(Copy{rounded, master});
}

void Update::for_elements(const ShardState& state, const std::function<void(const Elements&)>& work) const {
    const ParamBuffer& buffer = *state.buffer;
    const Labelled in_block(device, buffer.name());
    std::vector<Swapper::Operand> operands;
    for (const NamedState& plane : state.named) operands.push_back({plane.values, true, true});
    operands.push_back({buffer.own().gradient, true, false});
    operands.push_back({rounded_weights(buffer), false, true});

    swapper.run(operands, [&buffer, work](Extent window, const std::vector<Tensor>& on_device) {
        const size_t planes = on_device.size() - 2;
        with_rounding(buffer, on_device[0], on_device.back(), [&](const Tensor& rounded) {
            for (const Param& param : buffer.params()) {
                const Extent extent = Extent{param.offset - buffer.shard().first, param.size()}.within(window);
                if (extent.count == 0) continue;
                const auto part = [&](const Tensor& x) { return x ? x.slice_rows(extent.first, extent.count) : x; };
                Elements elements{param, part(on_device[0]), part(on_device[planes]), {}, part(rounded)};
                for (size_t plane = 1; plane < planes; plane++) elements.state.push_back(part(on_device[plane]));
                work(elements);
            }
        });
    });
}

}  // namespace titanite
