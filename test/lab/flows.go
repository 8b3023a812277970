package lab

import (
	"fmt"
	"net/netip"
)

// Flow is one entry of `sluice flows -o json`.
type Flow struct {
	Service, Protocol                  string
	Client, Frontend, Source, Endpoint string
	Carrier, State                     string
	BytesOut, BytesIn                  uint64
}

// Flows lists the node's flows. The filters are flags of `sluice flows`.
func (n *Node) Flows(t TB, filters ...string) []Flow {
	t.Helper()
	return Inspect[struct{ Flows []Flow }](t, n, append([]string{"flows"}, filters...)...).Flows
}

// AwaitCarrier waits until the client's flow is with the carrier. It calls nudge,
// unless that is nil, before each look.
func (n *Node) AwaitCarrier(t TB, client netip.AddrPort, carrier string, nudge func()) {
	t.Helper()
	Eventually(t, fmt.Sprintf("the flow from %s to be carried by %s", client, carrier), func() error {
		if nudge != nil {
			nudge()
		}
		flows := n.Flows(t, fmt.Sprint("--port=", client.Port()))
		for _, flow := range flows {
			if flow.Client == client.String() && flow.Carrier == carrier {
				return nil
			}
		}
		return fmt.Errorf("the table has %+v", flows)
	})
}

// OpenInKernel is Open for a flow through this node. It returns once the flow has left the relay.
func (n *Node) OpenInKernel(t TB, from *Host, protocol Protocol, to netip.AddrPort) (*Conn, Reply) {
	t.Helper()
	conn, reply := from.Open(t, protocol, to)
	n.AwaitCarrier(t, conn.Source(), "handoff", func() {
		_, err := conn.Ask()
		Must(t, err)
	})
	return conn, reply
}

// Expect fails t unless a round trip on conn gives the same reply as before.
func Expect(t TB, conn *Conn, want Reply) {
	t.Helper()
	if got, err := conn.Ask(); err != nil || got != want {
		t.Errorf("the flow from %s to %s gave %+v, %v; want %+v", conn.Source(), conn.RemoteAddr(), got, err, want)
	}
}
