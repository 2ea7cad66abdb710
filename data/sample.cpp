#include "data/sample.h"

namespace titanite {

std::vector<Sample> Sample::sides() const {
    if (pair.rejected_tokens == 0) return {*this};
    const Cuts tokens{{0, std::ssize(input_ids) - pair.rejected_tokens, std::ssize(input_ids)}};
    std::vector<Sample> both(2);
    for (const int index : {0, 1}) {
        const Extent mine = tokens[index];
        Sample& side = both[index];
        side.input_ids.assign(input_ids.begin() + mine.first, input_ids.begin() + mine.end());
        if (!labels.empty()) side.labels.assign(labels.begin() + mine.first, labels.begin() + mine.end());
        for (SampleImage image : images) {
            if (index == 1 && image.repeat_token > 0) image.first_token = image.repeat_token;
            image.first_token -= mine.first;
            image.repeat_token = 0;
            if (image.first_token >= 0 && image.first_token < mine.count) side.images.push_back(std::move(image));
        }
    }
    return both;
}

}  // namespace titanite
