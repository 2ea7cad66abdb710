// The figures of a machine that is planned for, and how long a kernel or a call would take on it.
// docs/planning.md states this model, and how far it is from measurements.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "kernels/cuda/peaks.h"
#include "kernels/device.h"

namespace titanite {

constexpr int most_planned_ranks = 16384;

// What joins a rank to others.
struct Wire {
    double bandwidth = 0;  // bytes a second in each direction, for each rank
    double latency = 0;    // seconds for one hop
};

// The parts of the peak figures that real work reaches.
struct Efficiency {
    double matmuls;  // on a GPU, within a tile: see roofline.cpp
    double attention;
    double memory;
    double wires;
    double launch_seconds;  // added to every launch
};

// For a GPU these are assumptions, since nothing has been timed on one. A CPU's peaks are those that microbench
// measures, which are nearer to what a step reaches.
inline constexpr Efficiency gpu_efficiency{0.76, 0.45, 0.8, 0.8, 3e-6};
inline constexpr Efficiency cpu_efficiency{0.9, 0.5, 1, 1, 2e-6};

struct Hardware {
    std::string name;
    Backend backend = Backend::cuda;
    int64_t memory_bytes = 0;  // for a rank's tensors, and NCCL
    double flops = 0;          // a second, in the run's type
    double memory_bandwidth = 0;
    Wire link;             // within a host
    Wire network;          // between hosts
    int architecture = 0;  // 90 for sm_90
    int multiprocessors = 0;
    double host_bandwidth = 0;              // PCIe's, in each direction
    int64_t host_memory_bytes = INT64_MAX;  // for a rank's offloaded tensors

    const Efficiency& efficiency() const { return backend == Backend::cuda ? gpu_efficiency : cpu_efficiency; }

    int launches(const OpInfo& info) const { return backend == Backend::cuda ? info.gpu_launches : 1; }

    double kernel_seconds(const OpInfo& info, int64_t bytes) const;  // in roofline.cpp

    // The two wires work at the same time.
    double transfer_seconds(double link_bytes, double network_bytes, double link_hops, double network_hops) const {
        return efficiency().launch_seconds + link_hops * link.latency + network_hops * network.latency +
               std::max(link_bytes / link.bandwidth, network_bytes / network.bandwidth) / efficiency().wires;
    }
};

struct GpuModel {
    const char* name;       // for --gpu
    const char* full_name;  // as the driver gives it
    double gibibytes;
    double fp32_teraflops;    // without the tensor cores
    double memory_bandwidth;  // GB/s, as are the next three
    double link_bandwidth;    // NVLink, or else PCIe
    double network_bandwidth;
    double host_bandwidth;
    int architecture;
    int multiprocessors;

    Hardware hardware(DType dtype) const {
        constexpr double held_back = 4;  // GiB: what train leaves free, CUDA's context and the libraries
        return {name,
                Backend::cuda,
                static_cast<int64_t>((gibibytes - held_back) * (1 << 30)),
                dtype == DType::bf16 ? cuda::bf16_peak_of(full_name) : fp32_teraflops * 1e12,
                memory_bandwidth * 1e9,
                {link_bandwidth * 1e9, 1e-6},
                {network_bandwidth * 1e9, 5e-6},
                architecture,
                multiprocessors,
                host_bandwidth * 1e9};
    }
};

// Nominal figures. The network is that of the usual host, which for the SXM forms has an adapter for each GPU.
inline constexpr GpuModel gpu_models[]{
    {"a100", "NVIDIA A100-SXM4-80GB", 80, 19.5, 2039, 300, 25, 32, 80, 108},
    {"a100-40gb", "NVIDIA A100-SXM4-40GB", 40, 19.5, 1555, 300, 25, 32, 80, 108},
    {"h100", "NVIDIA H100 80GB HBM3", 79.6, 67, 3350, 450, 50, 64, 90, 132},
    {"h100-pcie", "NVIDIA H100 PCIe", 79.6, 51, 2000, 64, 12.5, 64, 90, 114},
    {"h200", "NVIDIA H200", 140.4, 67, 4800, 450, 50, 64, 90, 132},
    {"b200", "NVIDIA B200", 179, 75, 7700, 900, 50, 64, 100, 148},
    {"l40s", "NVIDIA L40S", 45, 91.6, 864, 32, 6.25, 32, 89, 142},
    {"rtx4090", "NVIDIA GeForce RTX 4090", 24, 82.6, 1008, 16, 1.25, 32, 89, 128},
};

inline constexpr const GpuModel& usual_gpu = gpu_models[2];

// A server's core of about 2023. Ranks on one host pass messages through its memory.
inline Hardware usual_cpu(DType dtype, int threads) {
    return {.name = "cpu",
            .backend = Backend::cpu,
            .flops = threads * (dtype == DType::bf16 ? 200e9 : 100e9),
            .memory_bandwidth = threads * 15e9,
            .link = {5e9, 2e-6},
            .network = {1.25e9, 20e-6}};
}

}  // namespace titanite
