package hostler.yarn;

import java.io.IOException;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;
import org.apache.hadoop.util.Time;
import org.apache.hadoop.yarn.api.records.ContainerId;
import org.apache.hadoop.yarn.exceptions.YarnException;
import org.apache.hadoop.yarn.server.api.ResourceManagerConstants;
import org.apache.hadoop.yarn.server.nodemanager.Context;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.Container;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.ContainerState;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Keeps the ResourceManager in step with the daemon, and the daemon with the NodeManager. */
final class Rounds {
  private static final Logger LOG = LoggerFactory.getLogger(Rounds.class);

  private static final long EVERY_MS = 2_000;

  /** Recommissioning the node, or resizing it by hand, changes its counts without telling us. */
  private static final long REPEAT_AFTER_MS = 600_000;

  /** The pause doubles up to this, since each refusal is a line in an audit log. */
  private static final long LONGEST_RETRY_MS = 60_000;

  private final Context context;
  private final Daemon daemon;
  private final Capacity capacity;
  private final ScheduledExecutorService thread =
      Executors.newSingleThreadScheduledExecutor(
          org.apache.hadoop.util.Daemon::new); // It must not keep the NodeManager from ending.

  private volatile Offer latest = new Offer();
  private long answeredAt;
  private boolean answers = true;

  private Map<String, Long> told;
  private long toldManager;
  private long tellAgainAt;
  private long retryMs = EVERY_MS;

  Rounds(Context context, Daemon daemon, Capacity capacity) {
    this.context = context;
    this.daemon = daemon;
    this.capacity = capacity;
  }

  void start() {
    thread.scheduleWithFixedDelay(this::round, 0, EVERY_MS, TimeUnit.MILLISECONDS);
  }

  void stop() {
    thread.shutdownNow();
  }

  /** The device nodes that needed a lease when the daemon last answered. */
  List<String> nodes() {
    return latest.nodes;
  }

  Offer ask() {
    return ask(Time.monotonicNow());
  }

  /** What the daemon offers, or what stands in for that while it does not answer. */
  Offer ask(long now) {
    try {
      latest = daemon.offer(capacity.types);
      answeredAt = now;
      if (!answers) {
        LOG.info("Hostler answers again");
      }
      answers = true;
      return latest;
    } catch (IOException e) {
      if (answers) {
        LOG.warn("Hostler does not say what this node has: {}", e.getMessage());
      }
      answers = false;
      Offer meanwhile = new Offer();
      if (now - answeredAt < daemon.withdrawAfterMs) {
        meanwhile.resources = latest.resources;
      }
      return meanwhile;
    }
  }

  void round() {
    try {
      // Once it has registered, the NodeManager has also recovered its containers.
      long manager = context.getNodeStatusUpdater().getRMIdentifier();
      if (manager != ResourceManagerConstants.RM_INVALID_IDENTIFIER) {
        Offer offer = ask();
        offer.containers.forEach(this::releaseIfGone);
        tell(manager, offer.resources);
      }
    } catch (RuntimeException | Error e) {
      // Thrown on, it would silently end the rounds for good. Being out of threads is an Error.
      LOG.error("Cannot bring this node in step with Hostler", e);
    }
  }

  /**
   * For a launch that failed before it entered its lease, and for a container that outlived a
   * NodeManager without recovery. A container is known here before it has a lease, so looking after
   * the daemon has answered cannot mistake a new one.
   */
  private void releaseIfGone(String id, long lease) {
    try {
      Container container = context.getContainers().get(ContainerId.fromString(id));
      if (container == null || container.getContainerState() == ContainerState.DONE) {
        LOG.info("Releasing lease {}, since {} is gone", lease, id);
        daemon.release(lease);
      }
    } catch (IOException | IllegalArgumentException e) {
      LOG.warn("Cannot release lease {}: {}", lease, e.getMessage());
    }
  }

  private void tell(long manager, Map<String, Long> counts) {
    long now = Time.monotonicNow();
    if (counts.equals(told) && manager == toldManager && now < tellAgainAt) {
      return;
    }
    told = counts;
    toldManager = manager;
    try {
      capacity.update(context, counts);
      tellAgainAt = now + REPEAT_AFTER_MS;
      retryMs = EVERY_MS;
      LOG.info("This node offers {}", counts.isEmpty() ? "no devices" : counts);
    } catch (IOException | YarnException | RuntimeException e) {
      tellAgainAt = now + retryMs;
      retryMs = Math.min(2 * retryMs, LONGEST_RETRY_MS);
      LOG.warn(
          "Cannot tell the ResourceManager that this node offers {}. That needs its admin address,"
              + " and this account in yarn.admin.acl: {}",
          counts,
          e.toString());
    }
  }
}
