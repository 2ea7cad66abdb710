#include "commands/train/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <thread>

#include "core/log.h"
#include "core/stopwatch.h"

namespace titanite {
namespace {

constexpr const char* checkpoints_folder = "checkpoints";
constexpr const char* unfinished_file = "unfinished";
constexpr double seconds_to_let_go = 3;  // ranks outlive a killed mpirun by a second or two

void check_holds_no_run(const fs::path& out) {
    std::error_code unreadable;
    for (const char* name : {metrics_file.c_str(), "model", "adapter", "config.toml", checkpoints_folder}) {
        if (fs::exists(out / name, unreadable)) {
            throw InputError(
                "--out {} already holds a run (it has {}); pass --resume to go on with it, or choose another folder",
                out.string(), name);
        }
    }
}

void check_can_be_written(const fs::path& out) {
    std::error_code unreadable;
    fs::path existing = fs::absolute(out);
    while (!fs::exists(existing, unreadable)) existing = existing.parent_path();
    if (!fs::is_directory(existing))
        throw InputError("--out {}: {} is a file, not a folder", out.string(), existing.string());
    if (access(existing.c_str(), W_OK) != 0)
        throw InputError("--out {}: {} is not writable", out.string(), existing.string());
}

// The ranks share out the files. Returns the first thing that any found wrong, or else nothing.
std::string find_damage(const fs::path& folder, int64_t step, const World& world, std::optional<Manifest>& manifest) {
    std::string damage;
    try {
        manifest = Manifest::read(folder);
        if (manifest->step != step)
            throw InputError("{}: it is of step {}", (folder / manifest_file).string(), manifest->step);
        const std::vector<FileRecord> files = manifest->all_files();
        for (size_t i = world.rank(); i < files.size(); i += world.size()) files[i].verify(folder);
    } catch (const NewerFormatError&) {
        throw;
    } catch (const InputError& error) {
        damage = error.what();
    }
    for (const std::string& found : world.all_gather(damage)) {
        if (!found.empty()) return found;
    }
    return {};
}

}  // namespace

fs::path create_out_folder(const fs::path& folder) {
    std::error_code error;
    fs::create_directories(folder, error);
    if (error) throw InputError("--out {}: cannot create it: {}", folder.string(), error.message());
    return folder;
}

fs::path checkpoint_path(const fs::path& out, int64_t step) {
    return out / checkpoints_folder / fmt::format("step-{}", step);
}

std::vector<int64_t> checkpoint_steps(const fs::path& out) {
    std::vector<int64_t> steps;
    std::error_code absent;
    for (const fs::directory_entry& entry : fs::directory_iterator(out / checkpoints_folder, absent)) {
        const std::string name = entry.path().filename();
        const int64_t step = std::strtoll(name.c_str() + (name.find('-') + 1), nullptr, 10);
        if (step > 0 && checkpoint_path(out, step).filename() == name) steps.push_back(step);
    }
    std::sort(steps.rbegin(), steps.rend());
    return steps;
}

void run_in_folder(const fs::path& out, const std::function<void()>& run) {
    try {
        run();
    } catch (const InputError&) {
        throw;
    } catch (const std::exception& error) {
        const std::vector<int64_t> steps = checkpoint_steps(out);
        if (steps.empty()) throw;
        throw RunError("{}\nEarlier checkpoints are intact; --resume goes on from {}", error.what(),
                       checkpoint_path(out, steps[0]).string());
    }
}

RunFolder::RunFolder(const Options& options, const World& world) : options_(options), world_(world), out_(options.out) {
    if (world.rank() != 0) return;
    if (std::error_code unreadable; fs::exists(out_ / manifest_file, unreadable))
        throw InputError("--out {}: this is a checkpoint; give its run's folder, two levels up", out_.string());
    if (!options.resume) check_holds_no_run(out_);
    check_can_be_written(out_);
    if (options.resume && fs::exists(out_)) lock();
}

RunFolder::~RunFolder() {
    if (lock_ >= 0) close(lock_);
}

// The system lets go of the lock when the process ends, however it does, so none is ever stale.
void RunFolder::lock() {
    const fs::path path = out_ / ".lock";
    lock_ = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    for (const Stopwatch clock; lock_ < 0 || flock(lock_, LOCK_EX | LOCK_NB) != 0;) {
        if (errno != EWOULDBLOCK) {
            return log::warning(fmt::format("{}: cannot lock it ({}), so make sure that no other run uses this folder",
                                            path.string(), std::generic_category().message(errno)));
        }
        if (clock.seconds() > seconds_to_let_go)
            throw InputError("--out {} is in use by another run; end that one, or choose another folder",
                             out_.string());
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
}

std::optional<Manifest> RunFolder::find_checkpoint() {
    if (!options_.resume) return std::nullopt;
    const Stopwatch clock;
    const std::vector<int64_t> steps = world_.rank() == 0 ? checkpoint_steps(out_) : std::vector<int64_t>();
    for (size_t i = 0;; i++) {
        const int64_t step = world_.all_gather_values(i < steps.size() ? steps[i] : 0)[0];  // as rank 0 sees it
        if (step == 0) break;
        const fs::path folder = checkpoint_path(out_, step);
        std::optional<Manifest> manifest;
        const std::string damage = find_damage(folder, step, world_, manifest);
        if (damage.empty()) {
            log::note(fmt::format("checked {} in {:.3f} s", folder.string(), clock.seconds()));
            return manifest;
        }
        log::warning(fmt::format("skipping the damaged checkpoint of step {}: {}", step, damage));
        damaged_.push_back(step);
    }
    starts_over_ = !damaged_.empty();
    log::note(fmt::format("{} has no whole checkpoint, so the run starts at step 1", out_.string()));
    if (fs::exists(out_ / "model"))
        log::warning(fmt::format("when it ends, it will replace {}", (out_ / "model").string()));
    if (fs::exists(out_ / "adapter") && !options_.lora_rank)
        log::warning(fmt::format("{} is of an earlier run, and will not match the model", (out_ / "adapter").string()));
    return std::nullopt;
}

void RunFolder::open() {
    if (world_.rank() == 0) {
        create_out_folder(out_);
        if (lock_ < 0) {
            lock();
            check_holds_no_run(out_);  // another may have come and gone since this one looked
        }
        write_file(out_ / unfinished_file, "");
    }
    is_shared_ = check_all_ranks_see_it();
    if (world_.rank() != 0) return;
    std::error_code absent;
    for (const fs::directory_entry& entry : fs::directory_iterator(out_ / checkpoints_folder, absent)) {
        if (entry.path().filename().string().starts_with(".step-")) fs::remove_all(entry, absent);
    }
    if (starts_over_)
        fs::rename(out_ / metrics_file, out_ / fmt::format("metrics-to-damaged-{}.jsonl", damaged_[0]), absent);
    // What can be rescued from them is for the user to say. Under their names, --keep would count them.
    for (const int64_t step : damaged_) {
        const fs::path aside = out_ / checkpoints_folder / fmt::format("damaged-{}", step);
        fs::remove_all(aside);
        fs::rename(checkpoint_path(out_, step), aside);
    }
}

// Or the run would fail at its first save. One that has not asked for checkpoints goes on without them.
bool RunFolder::check_all_ranks_see_it() const {
    world_.barrier();
    std::error_code unreadable;
    const std::vector<int> seen = world_.all_gather_values(fs::exists(out_ / unfinished_file, unreadable) ? 1 : 0);
    const auto blind = std::find(seen.begin(), seen.end(), 0);
    if (blind == seen.end()) return true;
    const std::string problem =
        fmt::format("--out {}: rank {} does not see it, but each rank saves its own part of a checkpoint there",
                    out_.string(), blind - seen.begin());
    if (options_.save_every || options_.save_interval > 0 || options_.time_limit || options_.resume)
        throw InputError("{}. Choose a folder that all hosts share", problem);
    log::warning(problem + ". So this run saves none, cannot be resumed, and ignores SIGUSR1");
    return false;
}

void RunFolder::mark_finished() const {
    if (world_.rank() == 0) fs::remove(out_ / unfinished_file);
}

}  // namespace titanite
