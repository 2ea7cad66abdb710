#include "commands/train/report/tensorboard.h"

#include <fmt/format.h>

#include <chrono>

#include "core/checksum.h"

namespace titanite {
namespace {

// The numbers of the fields, in Event, Summary, Summary.Value and SessionLog.
constexpr int event_time = 1, event_step = 2, event_version = 3, event_summary = 5, event_session = 7;
constexpr int summary_value = 1;
constexpr int value_tag = 1, value_number = 2;
constexpr int session_status = 1, started = 1;

double seconds_since_1970() {
    return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// Rotated and offset, as the format demands.
std::string with_checksum(const std::string& bytes) {
    return bytes + bytes_of<uint32_t>(std::rotr(crc32c(bytes), 15) + 0xa282ead8);
}

// TensorBoard reads the files in order of name.
File create_in(const fs::path& folder) {
    fs::create_directories(folder);
    return File::create(folder / fmt::format("events.out.tfevents.{:.6f}.titanite", seconds_since_1970()));
}

}  // namespace

EventFile::EventFile(const fs::path& folder, int64_t first_step) : file_(create_in(folder)) {
    append(0, event_version, "brain.Event:2");
    append(first_step, event_session, Protobuf().integer(session_status, started).bytes());
}

void EventFile::add(int64_t step, const std::vector<std::pair<std::string, double>>& scalars) {
    Protobuf summary;
    for (const auto& [tag, number] : scalars)
        summary.message(summary_value, Protobuf().text(value_tag, tag).real(value_number, static_cast<float>(number)));
    append(step, event_summary, summary.bytes());
}

void EventFile::append(int64_t step, int field, const std::string& content) {
    const std::string event =
        Protobuf().real(event_time, seconds_since_1970()).integer(event_step, step).text(field, content).bytes();
    file_.append(with_checksum(bytes_of<uint64_t>(event.size())) + with_checksum(event));
}

}  // namespace titanite
