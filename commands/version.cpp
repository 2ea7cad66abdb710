// This is compiled again for every commit, so it takes the libraries' small headers where they have any.
#include "commands/version.h"

#include <cstdio>  // jpeglib.h needs FILE

#define PCRE2_CODE_UNIT_WIDTH 8
#include <dnnl.h>
#include <fmt/core.h>
#include <jpeglib.h>
#include <mpi.h>
#include <pcre2.h>
#include <png.h>
#include <toml++/impl/version.h>
#include <utf8proc.h>
#include <webp/decode.h>
#include <zlib.h>

#include <CLI/Version.hpp>
#include <nlohmann/json.hpp>

#ifdef TITANITE_CUDA
#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>
#include <nccl.h>
#endif

namespace titanite {
namespace {

std::string dotted(int64_t major, int64_t minor, int64_t patch) { return fmt::format("{}.{}.{}", major, minor, patch); }
std::string from_decimal(int64_t number) { return dotted(number / 10000, number / 100 % 100, number % 100); }

#ifdef __AVX512F__
constexpr const char* vectors = "AVX-512";
#else
constexpr const char* vectors = "AVX2";
#endif

#ifdef TITANITE_CUDA
constexpr const char* back_ends = "CPU, CUDA";

// None of these needs a GPU.
std::string nvidia_libraries() {
    int runtime = CUDART_VERSION, driver = 0, nccl = 0;
    cudaRuntimeGetVersion(&runtime);
    cudaDriverGetVersion(&driver);
    ncclGetVersion(&nccl);
    const auto release = [](int number) { return fmt::format("{}.{}", number / 1000, number / 10 % 100); };
    return fmt::format("GPUs: {}\nCUDA: {}\nCUDA driver: {}\ncuBLASLt: {}\ncuDNN: {}\nNCCL: {}\n", TITANITE_GPUS,
                       release(runtime), driver == 0 ? "none" : release(driver), from_decimal(cublasLtGetVersion()),
                       from_decimal(cudnnGetVersion()), from_decimal(nccl));
}
#else
constexpr const char* back_ends = "CPU";
std::string nvidia_libraries() { return ""; }
#endif

std::string mpi_version() {
    char text[MPI_MAX_LIBRARY_VERSION_STRING] = {};
    int length = 0;
    MPI_Get_library_version(text, &length);
    const std::string all = text;
    return all.substr(0, all.find(','));
}

std::string pcre2_version() {
    char text[64] = {};
    pcre2_config(PCRE2_CONFIG_VERSION, text);
    return text;
}

}  // namespace

// A library that can be asked gives the version that was loaded; the others give the one that was compiled in.
std::string describe_version() {
    std::string text = fmt::format("titanite {} ({})\n", TITANITE_VERSION, back_ends);
    const auto add = [&](const char* name, const std::string& value) { text += fmt::format("{}: {}\n", name, value); };
    add("commit", TITANITE_COMMIT);
    add("processor", fmt::format("{}, with {}", TITANITE_ARCH, vectors));
    add("compiler", "g++ " __VERSION__);
    text += nvidia_libraries();
    add("MPI", mpi_version());
    add("oneDNN", dotted(dnnl_version()->major, dnnl_version()->minor, dnnl_version()->patch));
    add("CLI11", CLI11_VERSION);
    add("toml++", dotted(TOML_LIB_MAJOR, TOML_LIB_MINOR, TOML_LIB_PATCH));
    add("nlohmann-json", dotted(NLOHMANN_JSON_VERSION_MAJOR, NLOHMANN_JSON_VERSION_MINOR, NLOHMANN_JSON_VERSION_PATCH));
    add("fmt", from_decimal(FMT_VERSION));
    add("PCRE2", pcre2_version());
    add("utf8proc", utf8proc_version());
    constexpr int jpeg = LIBJPEG_TURBO_VERSION_NUMBER;
    add("libjpeg-turbo", dotted(jpeg / 1000000, jpeg / 1000 % 1000, jpeg % 1000));
    add("libpng", png_get_libpng_ver(nullptr));
    const int webp = WebPGetDecoderVersion();
    add("libwebp", dotted(webp >> 16, webp >> 8 & 255, webp & 255));
    add("libexif", TITANITE_LIBEXIF);
    add("zlib", zlibVersion());
    return text;
}

}  // namespace titanite
