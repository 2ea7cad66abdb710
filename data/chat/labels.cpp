#include "data/chat/labels.h"

#include <algorithm>

#include "data/tokenizer/unicode.h"

namespace titanite {
namespace {

std::pair<size_t, size_t> find_answer(std::string_view text, Stretch stretch, const AnswerFrame& frame) {
    const std::string_view before = stretch.before(text);
    size_t start = frame.header.empty() ? text.npos : before.find(frame.header);
    if (start != text.npos) {
        start += stretch.lead + frame.header.size();
    } else {
        const std::string_view own = before.substr(stretch.first - stretch.lead);
        start = stretch.first + (std::ranges::mismatch(own, frame.header).in1 - own.begin());
    }
    stretch.end_data = std::max(stretch.end_data, start);
    const size_t marker = frame.end_marker.empty() ? text.npos : stretch.after(text).find(frame.end_marker);
    if (marker != text.npos) return {start, stretch.end_data + marker + frame.end_marker.size()};

    // Then whatever the template writes last ends the answer.
    const std::string_view closing = strip_back(text.substr(0, stretch.end).substr(stretch.end_data), is_space);
    return {start, closing.empty() ? stretch.end : stretch.end_data + closing.size()};
}

// For each turn, whether the record and the flag allow it any label.
std::vector<bool> allowed_turns(const Record& record, TrainOn train_on) {
    size_t first = train_on == TrainOn::all ? 0 : record.prompt_turns;
    for (size_t turn = first; train_on == TrainOn::last_answer && turn < record.turns.size(); turn++) {
        if (record.turns[turn].role == Role::assistant) first = turn;
    }
    std::vector<bool> allowed(record.turns.size());
    for (size_t turn = first; turn < allowed.size(); turn++) allowed[turn] = record.turns[turn].supervised;
    return allowed;
}

}  // namespace

std::vector<Stretch> find_stretches(const jinja::Text& text, std::span<const TextSource> sources) {
    std::vector<Stretch> stretches;
    for (size_t at = 0, end = 0; at < text.size(); at = end) {
        const jinja::Origin origin = text.origin(at);
        while (end < text.size() && text.origin(end) == origin) end++;
        if (origin == jinja::from_template) continue;
        const TextSource& source = sources[origin];
        if (stretches.empty() || stretches.back().turn != source.turn)
            stretches.push_back({source.turn, stretches.empty() ? 0 : stretches.back().end, at});
        Stretch& stretch = stretches.back();
        stretch.end = end;
        stretch.is_looped |= !source.is_data();
        if (!source.is_data()) continue;
        stretch.first_data = std::min(stretch.first_data, at);
        stretch.end_data = end;
    }
    for (size_t i = stretches.size(); i-- > 1;)
        stretches[i - 1].next_data = std::min(stretches[i].first_data, stretches[i].next_data);
    return stretches;
}

std::vector<bool> find_supervised(const jinja::Text& text, std::span<const TextSource> sources, const Record& record,
                                  const AnswerFrame& frame, TrainOn train_on, bool by_marks) {
    std::vector<bool> supervised(text.size(), train_on == TrainOn::all);
    for (size_t at = 0; by_marks && train_on != TrainOn::all && at < text.size(); at++)
        supervised[at] = text.is_generated(at);
    const auto fill = [&](size_t first, size_t end, bool value) {
        std::fill(supervised.begin() + first, supervised.begin() + end, value);
    };

    std::vector<Stretch> stretches = find_stretches(text, sources);
    std::erase_if(stretches, [](const Stretch& stretch) { return stretch.turn == TextSource::no_turn; });
    std::vector<bool> is_looped(record.turns.size());
    for (const Stretch& stretch : stretches) {
        if (stretch.is_looped) is_looped[stretch.turn] = true;
    }
    const std::vector<bool> allowed = allowed_turns(record, train_on);
    for (const Stretch& stretch : stretches) {
        if (is_looped[stretch.turn] && !stretch.is_looped)
            continue;  // another turn quotes it, as a result does its call
        if (!allowed[stretch.turn] && by_marks) fill(stretch.first, stretch.end, false);
        if (record.turns[stretch.turn].role != Role::assistant || (allowed[stretch.turn] && by_marks)) continue;
        const auto [first, end] = find_answer(text.bytes(), stretch, frame);
        fill(first, end, allowed[stretch.turn]);
    }
    return supervised;
}

}  // namespace titanite
