#include "commands/train/room.h"

#include <sys/resource.h>

#include <numeric>
#include <thread>

#include "commands/train/run_folder.h"
#include "commands/train/stop.h"
#include "core/log.h"
#include "core/stopwatch.h"
#include "core/text.h"

namespace titanite {
namespace {

// An error comes from another rank as text, with the system's words for its cause.
bool is_for_lack_of_room(std::string_view error) {
    return std::ranges::any_of(std::array{ENOSPC, EDQUOT, EFBIG}, [&](int cause) {
        return error.find(std::generic_category().message(cause)) != error.npos;
    });
}

}  // namespace

std::string lack_of_room(const fs::path& out, const std::vector<int64_t>& file_sizes) {
    const int64_t largest = std::ranges::max(file_sizes);
    if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < static_cast<rlim_t>(largest)) {
        return fmt::format("a file of {}, and `ulimit -f` allows {}", format_bytes(largest),
                           format_bytes(static_cast<int64_t>(limit.rlim_cur)));
    }
    const int64_t all = std::accumulate(file_sizes.begin(), file_sizes.end(), int64_t{0});
    std::error_code unknown;
    const fs::space_info space = fs::space(nearest_existing(out), unknown);
    if (unknown || space.capacity == 0 || space.available >= static_cast<uintmax_t>(all)) return "";
    return fmt::format("{}, and the disk has {} free", format_bytes(all),
                       format_bytes(static_cast<int64_t>(space.available)));
}

void save_when_there_is_room(const World& world, double seconds_at_stake, const std::function<void()>& save) {
    const double patience = std::clamp(seconds_at_stake, 5.0, 1800.0);
    const auto on_any_rank = [&](bool holds) { return std::ranges::max(world.all_gather_values(holds ? 1 : 0)) == 1; };
    std::optional<Stopwatch> waited;
    for (;;) {
        try {
            return save();
        } catch (const SharedError& error) {
            if (!is_for_lack_of_room(error.what())) throw;
            if (!waited) {
                waited.emplace();
                log::warning(fmt::format("{}\nMake room now: the run tries again for {}", error.what(),
                                         format_duration(patience)));
            }
            // Each try fills the disk anew, so they come more and more rarely.
            const double next_try = std::min(1.5 * waited->seconds() + 0.5, patience);
            if (on_any_rank(waited->seconds() >= patience)) throw;
            do {
                if (on_any_rank(stop_signal() != 0)) throw;
                std::this_thread::sleep_for(std::chrono::milliseconds(100));
            } while (!on_any_rank(waited->seconds() >= next_try));
        }
    }
}

}  // namespace titanite
