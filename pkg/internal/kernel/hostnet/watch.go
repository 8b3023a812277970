package hostnet

import (
	"encoding/binary"
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// changes says what a pass must look at. Events only ever say where to look;
// what is there is read afresh, so their order and number do not matter.
type changes struct {
	all bool
	// silent asks for a check of what netlink does not report: tcx and sk_lookup attachments, sysctls, and the inside
	// of the relay's namespace.
	silent bool
	// links holds those whose attributes or tc filters changed.
	links map[int]bool
	// addresses and routes are the node's; routing is sluice's own routes.
	addresses, routes, routing bool
	qdiscs, ipsec              bool
	// demand is true when the model changed.
	demand bool
}

// pending gathers changes until the next pass.
type pending struct {
	mu      sync.Mutex
	changes changes
	wake    chan struct{}
}

func (p *pending) add(c changes) {
	p.mu.Lock()
	sum := &p.changes
	sum.all = sum.all || c.all
	sum.addresses = sum.addresses || c.addresses
	sum.routes = sum.routes || c.routes
	sum.routing = sum.routing || c.routing
	sum.qdiscs = sum.qdiscs || c.qdiscs
	sum.ipsec = sum.ipsec || c.ipsec
	sum.demand = sum.demand || c.demand
	for index := range c.links {
		if sum.links == nil {
			sum.links = map[int]bool{}
		}
		sum.links[index] = true
	}
	p.mu.Unlock()
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

func (p *pending) take() changes {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.changes
	p.changes = changes{}
	return c
}

// The multicast groups of NETLINK_XFRM that report policies.
const (
	xfrmGroupExpire = 2
	xfrmGroupPolicy = 4
)

// watch feeds netlink's events to p until stop is called.
func watch(p *pending) (stop func(), err error) {
	route, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_TC,
		unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE,
		unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE)
	if err != nil {
		return nil, err
	}
	stopRoute := listen(route, p, routeEvent)
	xfrm, err := nl.Subscribe(unix.NETLINK_XFRM, xfrmGroupExpire, xfrmGroupPolicy)
	if errors.Is(err, unix.EPROTONOSUPPORT) { // a kernel without IPsec
		return stopRoute, nil
	}
	if err != nil {
		stopRoute()
		return nil, err
	}
	stopXfrm := listen(xfrm, p, func(syscall.NetlinkMessage) (changes, bool) { return changes{ipsec: true}, true })
	return func() { stopRoute(); stopXfrm() }, nil
}

func listen(socket *nl.NetlinkSocket, p *pending, judge func(syscall.NetlinkMessage) (changes, bool)) (stop func()) {
	var stopped atomic.Bool
	var reader sync.WaitGroup
	reader.Go(func() {
		for !stopped.Load() {
			messages, _, err := socket.Receive()
			if err != nil && !stopped.Load() { // events were lost, as a rule to a full buffer
				p.add(changes{all: true})
				time.Sleep(10 * time.Millisecond)
			}
			for _, message := range messages {
				if c, matters := judge(message); matters {
					p.add(c)
				}
			}
		}
	})
	return func() {
		stopped.Store(true)
		socket.Close()
		reader.Wait()
	}
}

// routeEvent says what a message of NETLINK_ROUTE may have disturbed. The routes
// and link-local addresses that come and go with every pod disturb nothing.
func routeEvent(message syscall.NetlinkMessage) (c changes, matters bool) {
	if len(message.Data) < unix.SizeofRtMsg {
		return c, false
	}
	// Messages about links, addresses and tc all keep the link's index here.
	link := map[int]bool{int(binary.NativeEndian.Uint32(message.Data[4:])): true}
	switch message.Header.Type {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK, unix.RTM_NEWTFILTER, unix.RTM_DELTFILTER:
		return changes{links: link}, true
	case unix.RTM_NEWQDISC, unix.RTM_DELQDISC:
		return changes{links: link, qdiscs: true}, true
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		address := nl.DeserializeIfAddrmsg(message.Data)
		linkLocal := address.Family == unix.AF_INET6 && address.Scope == unix.RT_SCOPE_LINK
		return changes{links: link, addresses: true}, !linkLocal
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		return routeChange(nl.DeserializeRtMsg(message.Data), message.Header)
	}
	return c, false
}

func routeChange(route *nl.RtMsg, header syscall.NlMsghdr) (c changes, matters bool) {
	switch {
	case route.Protocol == RouteProtocol:
		return changes{routing: true}, header.Type == unix.RTM_DELROUTE
	case route.Table != unix.RT_TABLE_MAIN:
		return c, false
	}
	host := route.Family == unix.AF_INET && route.Dst_len == 32 || route.Dst_len == 128
	return changes{routes: true}, !host
}
