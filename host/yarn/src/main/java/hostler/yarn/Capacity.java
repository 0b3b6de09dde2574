package hostler.yarn;

import java.io.IOException;
import java.util.Collections;
import java.util.HashMap;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.CommonConfigurationKeys;
import org.apache.hadoop.ipc.RPC;
import org.apache.hadoop.yarn.api.records.Resource;
import org.apache.hadoop.yarn.api.records.ResourceInformation;
import org.apache.hadoop.yarn.api.records.ResourceOption;
import org.apache.hadoop.yarn.client.ClientRMProxy;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.exceptions.YarnException;
import org.apache.hadoop.yarn.server.api.ResourceManagerAdministrationProtocol;
import org.apache.hadoop.yarn.server.api.protocolrecords.UpdateNodeResourceRequest;
import org.apache.hadoop.yarn.server.nodemanager.Context;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.monitor.ContainersMonitor;
import org.apache.hadoop.yarn.util.resource.ResourceUtils;

/** Tells the ResourceManager how many devices the node has. */
final class Capacity {
  /** The resource types that Hostler counts: GPUs, FPGAs, and any that the site does not. */
  final Set<String> types = new TreeSet<>();

  /** The site's own, such as licences. */
  private final Map<String, Long> others = new HashMap<>();

  private final Configuration impatient;

  Capacity(Configuration conf, long timeoutMs) {
    Map<String, ResourceInformation> given =
        ResourceUtils.getNodeResourceInformation(new Configuration(conf));
    for (String type : ResourceUtils.getResourceTypes().keySet()) {
      if (!given.containsKey(type)
          || type.equals(ResourceInformation.GPU_URI)
          || type.equals(ResourceInformation.FPGA_URI)) {
        types.add(type);
      } else if (!type.equals(ResourceInformation.MEMORY_URI)
          && !type.equals(ResourceInformation.VCORES_URI)) {
        others.put(type, given.get(type).getValue());
      }
    }

    // Hadoop's own settings would try for a quarter of an hour.
    // Any other kind of configuration would be read from disk again for each update.
    impatient = new YarnConfiguration(conf);
    impatient.setLong(YarnConfiguration.RESOURCEMANAGER_CONNECT_MAX_WAIT_MS, timeoutMs);
    impatient.setLong(YarnConfiguration.RESOURCEMANAGER_CONNECT_RETRY_INTERVAL_MS, timeoutMs / 5);
    impatient.setInt(YarnConfiguration.CLIENT_FAILOVER_MAX_ATTEMPTS, 5);
    impatient.setInt(CommonConfigurationKeys.IPC_CLIENT_CONNECT_MAX_RETRIES_KEY, 0);
    impatient.setInt(
        CommonConfigurationKeys.IPC_CLIENT_CONNECT_MAX_RETRIES_ON_SOCKET_TIMEOUTS_KEY, 0);
    impatient.setLong(CommonConfigurationKeys.IPC_CLIENT_CONNECT_TIMEOUT_KEY, timeoutMs);
    impatient.setLong(CommonConfigurationKeys.IPC_CLIENT_RPC_TIMEOUT_KEY, timeoutMs);
  }

  /** Sets the counts that the NodeManager registers with. */
  void configure(Configuration conf, Map<String, Long> counts) {
    for (String type : types) {
      conf.setLong(YarnConfiguration.NM_RESOURCES_PREFIX + type, counts.getOrDefault(type, 0L));
    }
    ResourceUtils.resetNodeResources();
  }

  /**
   * Changes them as {@code yarn rmadmin -updateNodeResource} does. A heartbeat cannot carry a
   * capacity, and registering again would lose the containers that are allocated but not started.
   */
  void update(Context context, Map<String, Long> counts) throws IOException, YarnException {
    // These follow what an operator has set at the ResourceManager since.
    ContainersMonitor monitor = context.getContainerManager().getContainersMonitor();
    Resource total =
        Resource.newInstance(
            monitor.getPmemAllocatedForContainers() >> 20,
            Math.toIntExact(monitor.getVCoresAllocatedForContainers()));
    others.forEach(total::setResourceValue);
    types.forEach(type -> total.setResourceValue(type, counts.getOrDefault(type, 0L)));
    // Without a timeout, no running container is killed to make the node fit.
    ResourceOption option =
        ResourceOption.newInstance(total, ResourceOption.OVER_COMMIT_TIMEOUT_MILLIS_DEFAULT);
    ResourceManagerAdministrationProtocol admin =
        ClientRMProxy.createRMProxy(impatient, ResourceManagerAdministrationProtocol.class);
    try {
      admin.updateNodeResource(
          UpdateNodeResourceRequest.newInstance(
              Collections.singletonMap(context.getNodeId(), option)));
    } finally {
      RPC.stopProxy(admin);
    }
  }
}
