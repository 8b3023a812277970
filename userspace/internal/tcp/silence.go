package tcp

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/userspace/internal/poll"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

// An endpoint that has left its Service keeps its connections for as long as it answers. If it died with its node it
// sends no reset, and TCP would take a quarter of an hour to give up. So the relay probes such an endpoint, and resets
// the connection after silenceLimit without an answer.
const (
	silenceLimit = 10 * time.Second
	silenceCheck = time.Second
)

var eagerKeepalive = []sock.Option{
	{Level: unix.SOL_TCP, Name: unix.TCP_KEEPIDLE, Value: 3},
	{Level: unix.SOL_TCP, Name: unix.TCP_KEEPINTVL, Value: 2},
	{Level: unix.SOL_SOCKET, Name: unix.SO_KEEPALIVE, Value: 1},
}

func (c *conn) hasDeparted() bool {
	if _, listed := c.port.Spec().Endpoint(c.flow.Endpoint); listed {
		return false
	}
	// If the Service was deleted and created again, c.port is the old, emptied Port. So check the registry's too.
	_, listed := c.worker.registry.Port(c.flow.Port).Spec().Endpoint(c.flow.Endpoint)
	return !listed
}

func (c *conn) suspectIfDeparted() {
	if c.phase != copying || c.suspicion != nil || !c.hasDeparted() {
		return
	}
	c.probe()
	c.endpoint.fd.Tune(eagerKeepalive...)
	c.suspicion = &poll.Timer{Alarm: poll.AlarmFunc(c.checkSilence)}
	c.worker.loop.After(c.suspicion, silenceCheck)
}

func (c *conn) checkSilence() {
	switch {
	case !c.hasDeparted():
		c.dropSuspicion()
		c.endpoint.fd.Tune(keepalive...)
	case isSilent(c.endpoint.fd):
		c.fail(contract.FailedEndpointGone, nil)
	default:
		c.worker.loop.After(c.suspicion, silenceCheck)
	}
}

// isSilent reports whether the peer has ignored repeated probes or retransmissions.
// TCP_USER_TIMEOUT would also cut a live peer that keeps its window closed.
func isSilent(fd sock.FD) bool {
	info, err := unix.GetsockoptTCPInfo(int(fd), unix.SOL_TCP, unix.TCP_INFO)
	return err == nil && max(info.Probes, info.Retransmits) >= 3 &&
		time.Duration(info.Last_ack_recv)*time.Millisecond >= silenceLimit
}

func (c *conn) dropSuspicion() {
	if c.suspicion != nil {
		c.worker.loop.Cancel(c.suspicion)
		c.suspicion = nil
	}
}
