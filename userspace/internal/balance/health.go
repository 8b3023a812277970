package balance

import (
	"net/netip"
	"slices"
	"time"
)

// A network policy may block just one client, so an endpoint's failures count only for the clients that met them. All
// clients skip the endpoint once it has failed two clients that other endpoints do serve.

const (
	// One failure can be a lost SYN. Three in a row are a pattern.
	failuresToSkip = 3
	// A skip starts short, for a pod that is restarting, and doubles up to about
	// the time that Kubernetes takes to notice a dead node.
	firstSkip   = 2 * time.Second
	longestSkip = 30 * time.Second
	// When a skip ends, one flow tries the endpoint. trialTime is how long other flows keep away while they wait for
	// the result.
	trialTime = time.Second
	// memory is how long a failure counts. The relay does not hear when a direct flow succeeds, so old failures must
	// lapse by themselves.
	memory = 2 * time.Minute

	clientsToEject = 2
	mostClients    = 16
)

// Fault is how an endpoint failed a flow.
type Fault uint8

// The faults.
const (
	Refusal Fault = iota
	// Silence may also mean that the endpoint, or the network, is overloaded. Skipping many endpoints would then
	// overload the rest, so at most half of a port's endpoints are skipped for silence.
	Silence
)

// health is the record of an endpoint whose last attempt failed.
type health struct {
	failures int
	fault    Fault
	failedAt time.Time
	clients  []failedClient
	// ejected is true once all clients skip the endpoint, and not just those that it has failed.
	ejected bool
	skip    time.Duration // the length of the latest skip
	until   time.Time
	onTrial bool
}

// failedClient is a client that an endpoint has failed.
type failedClient struct {
	client netip.Addr
	// served is true once another endpoint has answered it.
	served bool
	// skips is false while the client has no room under the cap on silent endpoints.
	skips bool
}

func (h *health) active(now time.Time) bool { return h != nil && now.Before(h.until) }

func (h *health) indexOf(client netip.Addr) int {
	return slices.IndexFunc(h.clients, func(w failedClient) bool { return w.client == client })
}

// concerns reports whether the record applies to the client. The zero address stands for all clients, and so matches
// only an ejected endpoint.
func (h *health) concerns(client netip.Addr) bool {
	if h == nil {
		return false
	}
	at := h.indexOf(client)
	return h.ejected || at >= 0 && h.clients[at].skips
}

func (h *health) skipped(client netip.Addr, now time.Time) bool {
	return h.active(now) && h.concerns(client)
}

// skippedForItself reports whether the client skips the endpoint because of its own failures, and not only of others'.
func (h *health) skippedForItself(client netip.Addr, now time.Time) bool {
	return h.skipped(client, now) && h.indexOf(client) >= 0
}

// Failed records that the endpoint refused a client's flow or left it unanswered. A relay that is
// behind records nothing, since the answer may be waiting in its own queues.
func (p *Port) Failed(endpoint netip.AddrPort, client netip.Addr, fault Fault, now time.Time) {
	if _, listed := p.Spec().Endpoint(endpoint); !listed || p.registry.behind() {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	h := p.addFailure(endpoint, client, fault, now)
	// Attempts that were under way when a skip began do not lengthen it.
	if h.failures >= failuresToSkip && (h.onTrial || !h.active(now)) {
		p.beginSkip(endpoint, client, now)
	} else if h.active(now) {
		p.joinSkip(endpoint, &h.clients[h.indexOf(client)], now)
	}
}

// joinSkip has a client take part in the endpoint's present skip, if the cap allows that client one more.
func (p *Port) joinSkip(endpoint netip.AddrPort, w *failedClient, now time.Time) {
	h := p.failing[endpoint]
	w.skips = p.maySkip(h, w.client, now)
	if w.skips {
		p.registry.kernel.Avoid(p.id, endpoint, w.client, h.until.Sub(now))
	}
}

func (p *Port) addFailure(endpoint netip.AddrPort, client netip.Addr, fault Fault, now time.Time) *health {
	h := p.failing[endpoint]
	if h == nil || now.Sub(h.failedAt) > memory {
		if p.failing == nil {
			p.failing = map[netip.AddrPort]*health{}
		}
		h = new(health)
		p.failing[endpoint] = h
	}
	h.failures, h.fault, h.failedAt = h.failures+1, fault, now
	if h.indexOf(client) < 0 {
		if len(h.clients) == mostClients {
			h.clients = slices.Delete(h.clients, 0, 1)
		}
		h.clients = append(h.clients, failedClient{client: client})
	}
	return h
}

func (p *Port) beginSkip(endpoint netip.AddrPort, client netip.Addr, now time.Time) {
	h := p.failing[endpoint]
	h.until, h.onTrial, h.ejected = now, false, false
	if !p.maySkip(h, client, now) {
		return
	}
	if h.skip == 0 {
		p.logChange("skipping an endpoint that keeps failing", endpoint)
	}
	h.skip = min(max(2*h.skip, firstSkip), longestSkip)
	h.until = now.Add(h.skip)
	p.registry.skips.Add(1)
	for i := range h.clients {
		p.joinSkip(endpoint, &h.clients[i], now)
	}
	p.considerEjecting(endpoint, now)
}

// maySkip reports whether the client may skip h's endpoint, given that at most half of the endpoints may be skipped for
// silence. The zero address stands for all clients.
func (p *Port) maySkip(h *health, client netip.Addr, now time.Time) bool {
	if h.fault != Silence {
		return true
	}
	skipped := 0
	for _, other := range p.failing {
		if other != h && other.fault == Silence && other.skipped(client, now) {
			skipped++
		}
	}
	return skipped < max(len(p.Spec().Endpoints)/2, 1)
}

// considerEjecting extends a skip to all clients, once enough of those that the endpoint failed have been served by
// other endpoints. That shows that the endpoint is at fault, and not those clients' access to the Service.
func (p *Port) considerEjecting(endpoint netip.AddrPort, now time.Time) {
	h, served := p.failing[endpoint], 0
	for _, w := range h.clients {
		if w.served {
			served++
		}
	}
	if served >= clientsToEject && !h.ejected && h.active(now) && p.mayEject(h, now) {
		h.ejected = true
		p.registry.kernel.Avoid(p.id, endpoint, netip.Addr{}, h.until.Sub(now))
	}
}

// mayEject reports whether one more skip would keep every client within the cap.
func (p *Port) mayEject(h *health, now time.Time) bool {
	// A client is often in many records, and maySkip reads them all, so each client is judged once. The zero address
	// stands for those that are in none.
	clients := map[netip.Addr]bool{{}: true}
	for _, other := range p.failing {
		if other.active(now) {
			for _, w := range other.clients {
				clients[w.client] = true
			}
		}
	}
	for client := range clients {
		if !p.maySkip(h, client, now) {
			return false
		}
	}
	return true
}

// Answered clears the endpoint's failures. It also notes that the client can reach the Service, which counts against
// the other endpoints that have failed this client.
func (p *Port) Answered(endpoint netip.AddrPort, client netip.Addr, now time.Time) {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if h := p.failing[endpoint]; h != nil && h.skip > 0 {
		p.logChange("a skipped endpoint answers again", endpoint)
	}
	delete(p.failing, endpoint)
	for other, h := range p.failing {
		if at := h.indexOf(client); at >= 0 && !h.clients[at].served {
			h.clients[at].served = true
			p.considerEjecting(other, now)
		}
	}
}

func (p *Port) logChange(message string, endpoint netip.AddrPort) {
	if p.registry.changeLog.Allow() {
		p.registry.log.Info(message, "service", p.Spec().Key.String(), "endpoint", endpoint)
	}
}

// IsSkipped reports whether the client's new flows avoid the endpoint.
func (p *Port) IsSkipped(endpoint netip.AddrPort, client netip.Addr, now time.Time) bool {
	if p == nil {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.failing[endpoint].skipped(client, now)
}

// beginTrial keeps other flows off an endpoint whose skip has just run out.
func (p *Port) beginTrial(endpoint netip.AddrPort, client netip.Addr, now time.Time) {
	h := p.failing[endpoint]
	if !h.concerns(client) || h.skip == 0 || h.active(now) || !p.maySkip(h, client, now) {
		return
	}
	// Since the skip ran out, its clients may have used up their room under the cap.
	h.ejected = h.ejected && p.mayEject(h, now)
	for i := range h.clients {
		h.clients[i].skips = p.maySkip(h, h.clients[i].client, now)
	}
	h.until, h.onTrial = now.Add(trialTime), true
}

// countSkipped counts the endpoints that any client skips.
func (p *Port) countSkipped(now time.Time) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	count := 0
	for _, h := range p.failing {
		if h.active(now) {
			count++
		}
	}
	return count
}
