// Answers the requests that Intel's GPU driver makes of Linux's xe driver.
#pragma once
#include <drm/xe_drm.h>

#include <cerrno>

#include "engine.hpp"

namespace stub {

struct Reply : std::string {
  template <class T>
  Reply& operator<<(const T& value) { return append((const char*)&value, sizeof value), *this; }
};

int query(Node& node, drm_xe_device_query& asked) {
  const Card& c = node.card;
  Reply reply;
  switch (asked.query) {
    case DRM_XE_DEVICE_QUERY_ENGINES:
      reply << u64(3);
      for (uint16_t kind : {DRM_XE_ENGINE_CLASS_RENDER, DRM_XE_ENGINE_CLASS_COPY, DRM_XE_ENGINE_CLASS_COMPUTE})
        reply << drm_xe_engine{{kind}};
      break;
    case DRM_XE_DEVICE_QUERY_MEM_REGIONS:
      reply << u64(c.mebibytes ? 2 : 1) << drm_xe_mem_region{DRM_XE_MEM_REGION_CLASS_SYSMEM, 0, 4096, 32ull << 30};
      if (c.mebibytes) reply << drm_xe_mem_region{DRM_XE_MEM_REGION_CLASS_VRAM, 1, kPage, c.size(), c.used(), c.size()};
      break;
    case DRM_XE_DEVICE_QUERY_CONFIG:
      reply << u64(5) << u64(c.pci_id | c.revision << 16) << u64(c.mebibytes != 0) << kPage << u64(48) << u64(1);
      break;
    case DRM_XE_DEVICE_QUERY_GT_LIST:
      reply << u64(1) << drm_xe_gt{0, 0, 0, {}, 19200000, c.mebibytes ? 2u : 1u, c.mebibytes ? 1u : 0u, c.architecture, c.release, c.stepping};
      break;
    case DRM_XE_DEVICE_QUERY_HWCONFIG:  // slices, cores, engines, memory channels and type, threads, local memory
      for (auto [key, value] : std::map<u32, u32>{{1, c.slices}, {2, c.cores}, {3, c.engines_a_core}, {10, 8}, {11, 4}, {15, 8}, {62, 64}, {65, c.is_xe2() ? 128 : 64}})
        reply << key << u32(1) << value;
      break;
    case DRM_XE_DEVICE_QUERY_GT_TOPOLOGY:
      for (auto [kind, count] : std::map<uint16_t, u32>{{DRM_XE_TOPO_DSS_COMPUTE, c.cores}, {DRM_XE_TOPO_L3_BANK, 16}, {DRM_XE_TOPO_EU_PER_DSS, c.engines_a_core}})
        reply << uint16_t(0) << kind << u32(8) << u64((1ull << count) - 1);
      break;
    case DRM_XE_DEVICE_QUERY_ENGINE_CYCLES:
      reply << drm_xe_query_engine_cycles{{}, CLOCK_MONOTONIC_RAW, 64, ticks(), ticks() * 52};
      break;
    default: return EINVAL;
  }
  if (asked.size && asked.data) memcpy((void*)asked.data, reply.data(), std::min<size_t>(asked.size, reply.size()));
  asked.size = reply.size();
  return 0;
}

int bind(Node& node, const drm_xe_vm_bind& asked) {
  const auto* steps = asked.num_binds == 1 ? &asked.bind : (const drm_xe_vm_bind_op*)asked.vector_of_binds;
  for (const auto* step = steps; step < steps + asked.num_binds; ++step) {
    if (step->op == DRM_XE_VM_BIND_OP_MAP_USERPTR) node.mappings[step->addr] = {step->range, (char*)step->userptr};
    if (step->op == DRM_XE_VM_BIND_OP_MAP && step->obj)
      node.mappings[step->addr] = {step->range, memory().bytes + node.buffers.at(step->obj).offset + step->obj_offset};
    if (step->op == DRM_XE_VM_BIND_OP_UNMAP)
      node.mappings.erase(node.mappings.lower_bound(step->addr), node.mappings.lower_bound(step->addr + step->range));
  }
  const auto* syncs = (const drm_xe_sync*)asked.syncs;
  for (const auto* sync = syncs; sync < syncs + asked.num_syncs; ++sync) *(u64*)sync->addr = sync->timeline_value;
  return 0;
}

int wait_for(const Card& card, const drm_xe_wait_user_fence& asked) {
  for (const u64 start = ticks();; pause_briefly()) {
    const u64 now = *(volatile u64*)asked.addr & asked.mask, wanted = asked.value & asked.mask;
    const bool holds[] = {now == wanted, now != wanted, now > wanted, now >= wanted, now < wanted, now <= wanted};
    if (holds[asked.op]) return 0;
    if (card.lost) return EIO;
    if (asked.timeout >= 0 && (ticks() - start) * 52 >= u64(asked.timeout)) return ETIME;
  }
}

int answer(Node& node, u32 request, void* argument) {
  if (request == DRM_IOCTL_XE_WAIT_USER_FENCE) return wait_for(node.card, *(drm_xe_wait_user_fence*)argument);
  Lock lock(node.mutex);
  switch (request) {
    case DRM_IOCTL_VERSION: {
      auto& version = *(drm_version*)argument;
      if (version.name) strncpy(version.name, "xe", version.name_len);
      return version.name_len = 2, 0;
    }
    case DRM_IOCTL_XE_DEVICE_QUERY: return query(node, *(drm_xe_device_query*)argument);
    case DRM_IOCTL_XE_GEM_CREATE: {
      auto& asked = *(drm_xe_gem_create*)argument;
      const bool on_card = asked.placement & 2;
      if (on_card && node.card.used() + asked.size > node.card.size()) return ENOMEM;
      const u64 offset = memory().end.fetch_add((asked.size + kPage - 1) / kPage * kPage);
      node.buffers[asked.handle = ++node.handles] = {offset, asked.size, on_card};
      if (on_card) node.card.allocated += asked.size;
      return 0;
    }
    case DRM_IOCTL_PRIME_HANDLE_TO_FD: {  // A file of the buffer's size, which starts with its record.
      auto& asked = *(drm_prime_handle*)argument;
      const Buffer& buffer = node.buffers.at(asked.handle);
      note("%u export %lu\n", node.card.bus, buffer.size);
      asked.fd = memfd_create("stub export", MFD_CLOEXEC);
      return ftruncate(asked.fd, buffer.size) || pwrite(asked.fd, &buffer, sizeof buffer, 0) < 0 ? errno : 0;
    }
    case DRM_IOCTL_PRIME_FD_TO_HANDLE: {
      auto& asked = *(drm_prime_handle*)argument;
      Buffer buffer;
      if (pread(asked.fd, &buffer, sizeof buffer, 0) < 0) return errno;
      return node.buffers[asked.handle = ++node.handles] = {buffer.offset, buffer.size, false, true}, 0;
    }
    case DRM_IOCTL_GEM_CLOSE: {
      if (auto entry = node.buffers.extract(((drm_gem_close*)argument)->handle)) {
        const auto [offset, size, on_card, imported] = entry.mapped();
        if (!imported) fallocate(memory().file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
        if (on_card) node.card.allocated -= size;
      }
      return 0;
    }
    case DRM_IOCTL_XE_GEM_MMAP_OFFSET: {
      auto& asked = *(drm_xe_gem_mmap_offset*)argument;
      return asked.offset = asked.handle ? node.buffers.at(asked.handle).offset : 0, 0;
    }
    case DRM_IOCTL_XE_VM_CREATE: return ((drm_xe_vm_create*)argument)->vm_id = 1, 0;
    case DRM_IOCTL_XE_VM_DESTROY: return 0;
    case DRM_IOCTL_XE_VM_BIND: return bind(node, *(drm_xe_vm_bind*)argument);
    case DRM_IOCTL_XE_EXEC_QUEUE_CREATE: {
      const u32 id = ((drm_xe_exec_queue_create*)argument)->exec_queue_id = ++node.handles;
      return node.engines[id] = new Engine(node), 0;
    }
    case DRM_IOCTL_XE_EXEC_QUEUE_DESTROY:
      return node.engines.at(((drm_xe_exec_queue_destroy*)argument)->exec_queue_id)->closed = true, 0;
    case DRM_IOCTL_XE_EXEC_QUEUE_GET_PROPERTY: return ((drm_xe_exec_queue_get_property*)argument)->value = node.card.lost, 0;
    case DRM_IOCTL_XE_EXEC: {
      if (node.card.lost) return ECANCELED;
      const auto& asked = *(drm_xe_exec*)argument;
      const auto* sync = asked.num_syncs ? (const drm_xe_sync*)asked.syncs : nullptr;
      node.engines.at(asked.exec_queue_id)->submit({asked.address, sync ? sync->addr : 0, sync ? sync->timeline_value : 0});
      return 0;
    }
    default: return note("%u refused %#x\n", node.card.bus, request), EINVAL;
  }
}

}  // namespace stub
