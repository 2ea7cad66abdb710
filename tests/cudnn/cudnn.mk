# A program that compiles the product's attention plans with the real cuDNN, and needs no GPU.
# It loads a driver of its own, which cuDNN then finds instead of the machine's.

CUDA_TEST_PROGRAMS += $(BUILD)/cudnn/plans
SOURCES += $(wildcard tests/cudnn/*.cpp)

OWN_DRIVER := -Wl,--no-as-needed,--disable-new-dtags,-rpath,'$$ORIGIN' $(BUILD)/cudnn/libcuda.so.1
$(BUILD)/cudnn/plans: $(BUILD)/cudnn/libcuda.so.1 \
    $(call objects,tests/cudnn/plans.cpp $(FRONTEND_SOURCE) kernels/cudnn_layout.cpp core/arena.cpp core/text.cpp)
	$(call link,$(OWN_DRIVER) $(CUDA_LIBS))

$(BUILD)/cudnn/libcuda.so.1: tests/cudnn/driver.cpp
	@mkdir -p $(@D)
	@$(CXX) -shared -fPIC -Wl,-soname,libcuda.so.1 $< -o $@
