#include "model/network.h"

#include "model/recommender/recommender.h"

namespace titanite {

std::unique_ptr<Network> make_network(Parameters& parameters, const ModelSpec& spec) {
    return spec.config.recommender ? make_recommender(parameters, spec) : make_transformer(parameters, spec);
}

}  // namespace titanite
