// What torch.xpu gets from SYCL: the GPUs, their descriptions, a queue for each, and memory.
#include <cstring>
#include <sycl/sycl.hpp>

namespace {

namespace info = sycl::info::device;
namespace intel = sycl::ext::intel::info::device;

// Level Zero's GPUs, in one context, as torch has them.
std::vector<sycl::queue>& queues() {
  static auto& all = *[] {
    auto found = new std::vector<sycl::queue>;
    for (const sycl::platform& platform : sycl::platform::get_platforms()) {
      if (platform.get_backend() != sycl::backend::ext_oneapi_level_zero) continue;
      for (const sycl::device& device : platform.get_devices(sycl::info::device_type::gpu))
        found->emplace_back(platform.khr_get_default_context(), device, sycl::property::queue::in_order{});
    }
    return found;
  }();
  return all;
}

}  // namespace

extern "C" {

struct Description {
  char name[128];
  unsigned char uuid[16];
  uint64_t bus, pci_id, is_integrated, total_memory, narrowest_sub_group;
};

int card_count() { return queues().size(); }
sycl::queue* card_queue(int index) { return &queues()[index]; }

void card_describe(int index, Description* out) {
  const sycl::device device = queues()[index].get_device();
  const auto lanes = device.get_info<info::sub_group_sizes>();
  std::strncpy(out->name, device.get_info<info::name>().c_str(), sizeof out->name - 1);
  std::memcpy(out->uuid, device.get_info<intel::uuid>().data(), sizeof out->uuid);
  out->bus = std::stoul(device.get_info<intel::pci_address>().substr(5, 2), nullptr, 16);
  out->pci_id = device.get_info<intel::device_id>();
  out->is_integrated = device.has(sycl::aspect::ext_oneapi_is_integrated_gpu);
  out->total_memory = device.get_info<info::global_mem_size>();
  out->narrowest_sub_group = *std::min_element(lanes.begin(), lanes.end());
}

// Null if the driver refuses.
void* card_allocate(sycl::queue* queue, size_t size) { return sycl::aligned_alloc_device(512, size, *queue); }

void card_free(sycl::queue* queue, void* address) try {
  sycl::free(address, *queue);
} catch (const sycl::exception&) {  // The card was reset, and its memory went with it.
}

}  // extern "C"
